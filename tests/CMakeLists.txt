# One executable for each folder of *_test.cpp files; the target legere_tests builds them all.

find_package(Catch2 CONFIG REQUIRED)
include(${Catch2_DIR}/Catch.cmake)
if(Catch2_VERSION VERSION_LESS 3)
  set(skipping SKIP_REGULAR_EXPRESSION SKIPPED:)  # See support/catch.hpp.
else()
  set(skipping SKIP_RETURN_CODE 4)
endif()

add_custom_target(legere_tests)
file(GLOB folders CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*_test.cpp)
list(TRANSFORM folders REPLACE "/.*" "")
list(REMOVE_DUPLICATES folders)

foreach(folder IN LISTS folders)
  set(name ${folder}_tests)
  if(folder MATCHES "^(backend|cuda|model)$")
    legere_add_executable(${name} ${folder}/*_test.cpp)
  else()
    legere_add_executable(${name} ${folder}/*_test.cpp WITHOUT_ENGINE)
  endif()
  add_dependencies(legere_tests ${name})
  target_include_directories(${name} PRIVATE .)
  target_link_libraries(${name} PRIVATE Catch2::Catch2WithMain)
  target_compile_definitions(${name} PRIVATE
    LEGERE_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures" LEGERE_PROGRAM="${PROJECT_BINARY_DIR}/legere")
  # Tests spend longer compiling than running. The kernels come precompiled, as they ship.
  target_compile_options(${name} PRIVATE $<$<CONFIG:Release>:-O0 -UNDEBUG>)
  if(folder STREQUAL "program")
    add_dependencies(${name} legere)
    if(TARGET legere::mpi)
      find_program(LEGERE_MPIRUN mpirun REQUIRED)
      target_compile_definitions(${name} PRIVATE LEGERE_MPIRUN="${LEGERE_MPIRUN}")
    endif()
  endif()
  if(folder STREQUAL "cuda" AND TARGET legere_cuda)
    target_link_libraries(${name} PRIVATE legere::cuda)
    # The backend's Thrust operations are compiled a second time, for Thrust's OpenMP system.
    find_path(LEGERE_THRUST thrust/version.h HINTS ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES cccl REQUIRED)
    target_include_directories(${name} SYSTEM PRIVATE ${LEGERE_THRUST} ${CUDAToolkit_INCLUDE_DIRS})
    target_compile_definitions(${name} PRIVATE THRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_OMP)
  endif()
  # Tests run side by side, where idle threads that spin would starve their neighbours.
  catch_discover_tests(${name} TEST_PREFIX ${folder}/ PROPERTIES ${skipping} ENVIRONMENT OMP_WAIT_POLICY=passive)
endforeach()

# Each <name>_fuzzer.cpp is a program where `./run fuzz` builds it with Clang. Elsewhere they make one object,
# for the linter.
file(GLOB fuzzers CONFIGURE_DEPENDS fuzz/*_fuzzer.cpp)
add_library(legere_fuzzing INTERFACE)
target_include_directories(legere_fuzzing INTERFACE .)
target_link_libraries(legere_fuzzing INTERFACE legere::legere)
target_compile_definitions(legere_fuzzing INTERFACE LEGERE_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
if(LEGERE_SANITIZE MATCHES fuzzer)
  foreach(source IN LISTS fuzzers)
    cmake_path(GET source STEM name)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE legere_fuzzing)
  endforeach()
else()
  add_library(legere_fuzzers OBJECT EXCLUDE_FROM_ALL ${fuzzers})
  target_link_libraries(legere_fuzzers PRIVATE legere_fuzzing)
endif()

add_subdirectory(structure)
