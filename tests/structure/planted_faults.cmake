# Runs the layering check and the amalgamation on a small tree made at ${ROOT}, with and without faults.
cmake_minimum_required(VERSION 4.4)

set(layering ${CMAKE_CURRENT_LIST_DIR}/layering.cmake)
set(amalgamate ${CMAKE_CURRENT_LIST_DIR}/../../cmake/amalgamate.cmake)

# Runs a script on the tree. It must succeed if `complaint` is empty, and otherwise fail with that text.
function(expect complaint)
  execute_process(COMMAND ${CMAKE_COMMAND} -D ROOT=${ROOT} ${ARGN} RESULT_VARIABLE failed ERROR_VARIABLE said)
  if(complaint STREQUAL "" AND failed)
    message(SEND_ERROR "a sound tree was refused: ${said}")
  elseif(NOT complaint STREQUAL "" AND NOT (failed AND said MATCHES "${complaint}"))
    message(SEND_ERROR "expected \"${complaint}\" but got \"${said}\"")
  endif()
endfunction()

function(write header text)
  file(WRITE ${ROOT}/include/legere/${header} "#pragma once\n${text}\n")
endfunction()

function(expect_refused header included)
  write(${header} "#include \"legere/${included}\"")
  expect("${header} may not include ${included}" -P ${layering})
  file(REMOVE ${ROOT}/include/legere/${header})
endfunction()

file(REMOVE_RECURSE ${ROOT})
write(core/a.hpp "constexpr int a[] = {1, 2};")
write(backend/cpu/b.hpp "#include \"legere/core/a.hpp\"\nconstexpr int b = a[0];")
write(pipeline/defaults.hpp "#ifdef WITH_B\n#include \"legere/backend/cpu/b.hpp\"\n#endif")
write(legere.hpp "#include \"legere/pipeline/defaults.hpp\"\n#include \"legere/core/a.hpp\"\nstatic_assert(a[1] == 2);")

expect("" -P ${layering})
expect_refused(core/x.hpp nn/y.hpp)
expect_refused(heads/x.hpp losses/y.hpp)
expect_refused(nn/x.hpp backend/cpu/b.hpp)
expect_refused(backend/cuda/x.hpp backend/cpu/b.hpp)
expect_refused(nn/x.hpp legere.hpp)

expect("stale" -D CHECK=ON -P ${amalgamate})
expect("" -P ${amalgamate})
expect("" -D CHECK=ON -P ${amalgamate})
foreach(flag -DWITH_B -UWITH_B)
  execute_process(COMMAND ${COMPILER} -std=c++23 -fsyntax-only ${flag} -include ${ROOT}/single_include/legere.hpp -x c++ /dev/null
    COMMAND_ERROR_IS_FATAL ANY)
endforeach()
write(core/a.hpp "constexpr int a[] = {3, 2};")
expect("stale" -D CHECK=ON -P ${amalgamate})
