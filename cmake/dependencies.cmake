# What the headers need. The build tree and the installed package both use this file, so the optional
# libraries and the vector width are chosen where the headers are compiled.

set(LEGERE_SIMD avx2 CACHE STRING "Vector instructions: avx2 (with FMA; x86 only), native or none")
set_property(CACHE LEGERE_SIMD PROPERTY STRINGS avx2 native none)

function(legere_add_dependencies target)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
    message(FATAL_ERROR "legere needs GCC 16 or later, and ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}")
  endif()
  if(NOT DEFINED BLA_VENDOR)
    set(BLA_VENDOR OpenBLAS)  # For xtensor-blas, which looks for a BLAS itself.
  endif()
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  # Debian keeps its builds side by side. The one on OpenMP shares our threads.
  find_package(OpenBLAS CONFIG REQUIRED HINTS /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}/openblas-openmp)
  find_package(xtensor CONFIG REQUIRED)
  find_package(xtensor-blas CONFIG REQUIRED)
  find_package(xsimd CONFIG REQUIRED)
  find_package(nlohmann_json 3.11 CONFIG REQUIRED)
  find_package(ZLIB REQUIRED)
  # Debian's utf8proc has no CMake package, and its libzip's needs command-line tools that we do not.
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(legere_utf8proc REQUIRED IMPORTED_TARGET libutf8proc)
  pkg_check_modules(legere_zip REQUIRED IMPORTED_TARGET libzip)

  target_compile_features(${target} INTERFACE cxx_std_23)
  target_include_directories(${target} SYSTEM INTERFACE ${OpenBLAS_INCLUDE_DIRS})
  target_link_libraries(${target} INTERFACE
    OpenMP::OpenMP_CXX ${OpenBLAS_LIBRARIES} xtensor xtensor-blas xsimd
    nlohmann_json::nlohmann_json ZLIB::ZLIB PkgConfig::legere_utf8proc PkgConfig::legere_zip)

  find_package(dnnl 3 CONFIG QUIET)
  if(dnnl_FOUND AND DNNL_CPU_THREADING_RUNTIME STREQUAL "OMP")
    target_compile_definitions(${target} INTERFACE LEGERE_WITH_ONEDNN)
    target_link_libraries(${target} INTERFACE DNNL::dnnl)
    message(STATUS "legere: AMX and AVX-VNNI through oneDNN ${dnnl_VERSION}")
  else()
    message(STATUS "legere: no oneDNN 3 built on OpenMP was found, so this build uses neither AMX nor AVX-VNNI")
  endif()

  find_package(CURL QUIET)
  if(CURL_FOUND)
    target_compile_definitions(${target} INTERFACE LEGERE_WITH_CURL)
    target_link_libraries(${target} INTERFACE CURL::libcurl)
    find_package(OpenSSL QUIET COMPONENTS Crypto)  # Checks the hashes of downloads, and not only their sizes.
    if(OpenSSL_FOUND)
      target_compile_definitions(${target} INTERFACE LEGERE_WITH_OPENSSL)
      target_link_libraries(${target} INTERFACE OpenSSL::Crypto)
    endif()
  else()
    message(STATUS "legere: no libcurl was found, so this build cannot download checkpoints")
  endif()

  set(vector_flags "")
  if(NOT LEGERE_SIMD MATCHES "^(avx2|native|none)$")
    message(FATAL_ERROR "LEGERE_SIMD is '${LEGERE_SIMD}'; it must be avx2, native or none")
  elseif(LEGERE_SIMD STREQUAL "native")
    set(vector_flags -march=native)
  elseif(LEGERE_SIMD STREQUAL "avx2" AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
    set(vector_flags -mavx2 -mfma)
  endif()
  target_compile_options(${target} INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${vector_flags}>")
  # The kernels are compiled with the consumer's code, which CMake leaves unoptimised if no build type is set.
  if(NOT CMAKE_CXX_FLAGS MATCHES "(^| )-O")
    target_compile_options(${target} INTERFACE "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<CONFIG:>>:-O2>")
  endif()
endfunction()

# The target legere::precompiled: the same library, with the engine and the CPU kernels compiled once, from the
# sources in `folder`, and not again with every change to the code that uses them.
function(legere_add_precompiled folder)
  add_library(legere_precompiled STATIC EXCLUDE_FROM_ALL ${folder}/cpu.cpp ${folder}/engine.cpp)
  add_library(legere::precompiled ALIAS legere_precompiled)
  target_link_libraries(legere_precompiled PUBLIC legere::legere)
  target_compile_definitions(legere_precompiled PUBLIC LEGERE_PRECOMPILED)
  set_target_properties(legere_precompiled PROPERTIES CXX_SCAN_FOR_MODULES OFF)
endfunction()

# The target legere::mpi, for training and predicting on several ranks. There is none without an MPI.
function(legere_add_mpi)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI QUIET COMPONENTS CXX)
  if(NOT MPI_CXX_FOUND)
    message(STATUS "legere: no MPI was found, so this build runs as one rank only")
    return()
  endif()
  add_library(legere::mpi INTERFACE IMPORTED GLOBAL)
  target_compile_definitions(legere::mpi INTERFACE LEGERE_WITH_MPI)
  target_link_libraries(legere::mpi INTERFACE MPI::MPI_CXX)
  message(STATUS "legere: several ranks through MPI ${MPI_CXX_VERSION}")
  if(NOT TARGET legere::cuda)
    return()
  endif()
  find_path(LEGERE_NCCL_INCLUDE nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_library(LEGERE_NCCL nccl HINTS ${CUDAToolkit_LIBRARY_DIR} ${CUDAToolkit_LIBRARY_ROOT}/lib)
  if(LEGERE_NCCL_INCLUDE AND LEGERE_NCCL)
    target_compile_definitions(legere::mpi INTERFACE LEGERE_WITH_NCCL)
    target_include_directories(legere::mpi INTERFACE ${LEGERE_NCCL_INCLUDE})
    target_link_libraries(legere::mpi INTERFACE ${LEGERE_NCCL} CUDA::cudart_static)
    message(STATUS "legere: gradients between GPUs through NCCL")
  endif()
endfunction()
