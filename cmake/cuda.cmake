# The target legere::cuda: the CUDA backend's one translation unit, ${legere_cuda_source}, compiled against
# the headers in ${legere_cuda_includes}. There is no such target without a compiler of CUDA 13 or later.

find_package(CUDAToolkit 13 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT TARGET CUDA::cublasLt)
  message(STATUS "legere: no CUDA Toolkit 13 with cuBLASLt was found, so this build has no GPU backend")
  return()
endif()

function(legere_nvcc_accepts accepted compiler)
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -ccbin ${compiler} -E -x cu /dev/null
    RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
  if(failed)
    set(${accepted} FALSE PARENT_SCOPE)
  endif()
endfunction()

# nvcc lags behind GCC: 13.0 takes none after 15. An older one's objects link with the newer standard library.
if(NOT DEFINED ENV{CUDAHOSTCXX})
  find_program(CMAKE_CUDA_HOST_COMPILER NAMES ${CMAKE_CXX_COMPILER} g++-15 g++-14 g++-13 g++-12
    VALIDATOR legere_nvcc_accepts)
  if(NOT CMAKE_CUDA_HOST_COMPILER)
    message(WARNING "legere: nvcc ${CUDAToolkit_VERSION} accepts no compiler here, so this build has no GPU backend. "
      "Install g++-15, or name a compiler in CUDAHOSTCXX.")
    return()
  endif()
endif()
if(NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "CUDA compiler")
endif()

# Machine code for Ampere, which Ada runs too, and Hopper; the driver compiles Hopper's PTX for later cards.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CUDA)
# Or the folder of nvcc's host compiler, with its older standard library, would come first in every link.
set(CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES ${CMAKE_CUDA_HOST_IMPLICIT_LINK_DIRECTORIES})

add_library(legere_cuda STATIC EXCLUDE_FROM_ALL ${legere_cuda_source})
add_library(legere::cuda ALIAS legere_cuda)
target_include_directories(legere_cuda PRIVATE ${legere_cuda_includes})
target_compile_features(legere_cuda PRIVATE cuda_std_20)  # The newest that nvcc 13.0 has.
target_compile_options(legere_cuda PRIVATE --extended-lambda --expt-relaxed-constexpr -Xcompiler=-Wall,-Wextra)
target_compile_definitions(legere_cuda INTERFACE LEGERE_WITH_CUDA)
# clang-tidy cannot read nvcc's command lines.
set_target_properties(legere_cuda PROPERTIES EXPORT_COMPILE_COMMANDS OFF POSITION_INDEPENDENT_CODE ON)
# Nothing of NVIDIA's is loaded at the start. cuBLASLt is loaded when a GPU is opened, and its folder is not
# made an rpath, where a system folder would come before the program's own libraries.
target_link_libraries(legere_cuda PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
get_target_property(legere_cublas CUDA::cublasLt IMPORTED_LOCATION)
cmake_path(GET legere_cublas PARENT_PATH legere_cublas_folder)
target_compile_definitions(legere_cuda PRIVATE LEGERE_CUBLAS_FOLDER="${legere_cublas_folder}")
message(STATUS "legere: GPU backend through CUDA ${CUDAToolkit_VERSION}, for ${CMAKE_CUDA_ARCHITECTURES}")
