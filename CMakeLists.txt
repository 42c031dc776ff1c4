cmake_minimum_required(VERSION 3.25)

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Release, Debug or RelWithDebInfo")
  # Never -ffast-math: it reorders sums and drops the checks for values that are not finite.
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG -fno-math-errno" CACHE STRING "Flags of a Release build")
  set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "Flags of a Release build, for nvcc")
endif()

project(legere VERSION 0.1.0 DESCRIPTION "Reading comprehension with encoder models" LANGUAGES CXX)

option(LEGERE_BUILD_PROGRAMS "Build the program, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(LEGERE_BUILD_TESTS "Build the tests (needs the program)" ${LEGERE_BUILD_PROGRAMS})
option(LEGERE_CUDA "Offer the GPU backend, legere::cuda, if there is a CUDA compiler" ON)
option(LEGERE_MPI "Offer several ranks, legere::mpi, if there is an MPI" ON)
option(LEGERE_INSTALL "Install the headers, the CMake package and the program" ${PROJECT_IS_TOP_LEVEL})

add_library(legere_headers INTERFACE)
add_library(legere::legere ALIAS legere_headers)
target_include_directories(legere_headers INTERFACE include single_include)
include(cmake/dependencies.cmake)
legere_add_dependencies(legere_headers)

if(LEGERE_CUDA)
  set(legere_cuda_source ${PROJECT_SOURCE_DIR}/cmake/precompiled/cuda.cu)
  set(legere_cuda_includes ${PROJECT_SOURCE_DIR}/include)
  include(cmake/cuda.cmake)
endif()

if(LEGERE_MPI)
  legere_add_mpi()
endif()

if(LEGERE_BUILD_PROGRAMS)
  include(cmake/programs.cmake)
  if(LEGERE_BUILD_TESTS)
    enable_testing()
    add_subdirectory(tests)
  endif()
endif()

if(LEGERE_INSTALL)
  include(cmake/install.cmake)
endif()
