# Joins include/legere/legere.hpp and all that it includes into single_include/legere.hpp.
#
#   cmake [-D ROOT=<source tree>] [-D CHECK=ON] -P cmake/amalgamate.cmake
#
# CHECK writes nothing, and fails if the single header differs from what would be written.
cmake_minimum_required(VERSION 4.4)

if(NOT DEFINED ROOT)
  cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH ROOT)
endif()

# Sets `expanded` to the headers that `header` needs and then itself, and adds them to `seen`.
function(expand header)
  if(header IN_LIST seen)
    set(expanded "" PARENT_SCOPE)
    return()
  endif()
  list(APPEND seen ${header})
  file(READ "${ROOT}/include/${header}" rest)
  string(REPLACE "#pragma once\n" "" rest "\n${rest}")

  set(text "\n\n// ==== ${header}")
  set(needed "")
  while(rest MATCHES "\n#include \"(legere/[^\"]+)\"[^\n]*")
    set(included "${CMAKE_MATCH_1}")
    string(LENGTH "${CMAKE_MATCH_0}" length)
    string(FIND "${rest}" "${CMAKE_MATCH_0}" at)
    string(SUBSTRING "${rest}" 0 ${at} before)
    math(EXPR at "${at} + ${length}")
    string(SUBSTRING "${rest}" ${at} -1 rest)
    string(APPEND text "${before}")
    # Each header appears once, before those that need it, even if they include it under an #if.
    expand(${included})
    string(APPEND needed "${expanded}")
  endwhile()
  set(expanded "${needed}${text}${rest}" PARENT_SCOPE)
  set(seen "${seen}" PARENT_SCOPE)
endfunction()

set(seen "")
if(EXISTS "${ROOT}/include/legere/backend/cuda/device.cuh")
  # nvcc gets the backend's declarations and definitions, and none of the library that it cannot compile.
  expand(legere/backend/cuda/cuda.hpp)
  set(for_both "${expanded}")
  set(seen_by_both "${seen}")
  expand(legere/backend/cuda/device.cuh)
  set(for_nvcc "${expanded}")
  set(seen "${seen_by_both}")
  expand(legere/legere.hpp)
  set(expanded "${for_both}\n#ifdef LEGERE_CUDA_IMPLEMENTATION${for_nvcc}\n#else${expanded}\n#endif\n")
else()
  expand(legere/legere.hpp)
endif()
string(REGEX REPLACE "\n\n\n+" "\n\n" expanded "${expanded}")
set(wanted "// legere in one header. Generated from include/legere by `./run amalgamate`: edit those files.
// SPDX-License-Identifier: MIT
#pragma once${expanded}")

set(output "${ROOT}/single_include/legere.hpp")
set(present "")
if(EXISTS "${output}")
  file(READ "${output}" present)
endif()
if(NOT present STREQUAL wanted)
  if(CHECK)
    message(FATAL_ERROR "single_include/legere.hpp is stale; run ./run amalgamate")
  endif()
  file(WRITE "${output}" "${wanted}")
endif()
