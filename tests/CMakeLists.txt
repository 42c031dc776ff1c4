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
  legere_add_executable(${name} ${folder}/*_test.cpp)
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

# Fuzzers link only with Clang's libFuzzer. They are compiled here so that the linter sees them.
file(GLOB fuzzers CONFIGURE_DEPENDS */*_fuzzer.cpp)
if(fuzzers)
  add_library(legere_fuzzers OBJECT EXCLUDE_FROM_ALL ${fuzzers})
  target_include_directories(legere_fuzzers PRIVATE .)
  target_link_libraries(legere_fuzzers PRIVATE legere::legere)
  target_compile_definitions(legere_fuzzers PRIVATE LEGERE_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
endif()

add_subdirectory(structure)
