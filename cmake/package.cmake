# `cpack` makes an archive of the headers, the CMake package and the program with its libraries. This build may
# be for the processor at hand, so the archive has a build of its own, which assumes no more than x86-64-v3.

set(portable ${PROJECT_BINARY_DIR}/portable)
file(CONFIGURE OUTPUT build-portable.cmake @ONLY CONTENT [[
execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND "@CMAKE_COMMAND@" -S "@PROJECT_SOURCE_DIR@" -B "@portable@"
  -G "@CMAKE_GENERATOR@" -D "CMAKE_CXX_COMPILER=@CMAKE_CXX_COMPILER@" -D "CMAKE_PREFIX_PATH=@CMAKE_PREFIX_PATH@"
  -D LEGERE_SIMD=avx2 -D LEGERE_BUNDLE=ON -D LEGERE_CUDA=@LEGERE_CUDA@ -D LEGERE_MPI=OFF -D LEGERE_BUILD_TESTS=OFF)
execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND "@CMAKE_COMMAND@" --build "@portable@")
]])

set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_FILE_NAME legere-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_VENDOR "the legere authors")
set(CPACK_INSTALL_SCRIPTS ${PROJECT_BINARY_DIR}/build-portable.cmake)
set(CPACK_INSTALL_CMAKE_PROJECTS "${portable};legere;ALL;/")
include(CPack)
