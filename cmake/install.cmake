# Installs both forms of the headers, the package that find_package(legere) loads, and the program.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_DATADIR}/cmake/legere)
configure_package_config_file(cmake/legere-config.cmake.in legere-config.cmake
  INSTALL_DESTINATION ${package_folder} PATH_VARS CMAKE_INSTALL_INCLUDEDIR)
write_basic_package_version_file(legere-config-version.cmake COMPATIBILITY SameMinorVersion ARCH_INDEPENDENT)

install(DIRECTORY include/ single_include/ TYPE INCLUDE)
install(
  FILES cmake/dependencies.cmake cmake/cuda.cmake cmake/precompiled/cuda.cu
        cmake/precompiled/cpu.cpp cmake/precompiled/engine.cpp
        ${PROJECT_BINARY_DIR}/legere-config.cmake ${PROJECT_BINARY_DIR}/legere-config-version.cmake
  DESTINATION ${package_folder})
install(FILES LICENSE TYPE DOC)
if(TARGET legere AND LEGERE_BUNDLE)
  # The C library, and those that hold certificates and get security updates, stay the system's.
  install(TARGETS legere RUNTIME_DEPENDENCY_SET libraries)
  install(CODE "if(POLICY CMP0207)\n  cmake_policy(SET CMP0207 NEW)\nendif()")
  install(RUNTIME_DEPENDENCY_SET libraries DESTINATION lib/legere
    PRE_EXCLUDE_REGEXES "^ld-" "^lib(c|m|dl|rt|pthread|curl|ssl|crypto)\\.so")
  target_link_options(legere PRIVATE LINKER:--disable-new-dtags)  # The libraries find each other by its path too.
  # A conda compiler adds its own folder to the path.
  install(CODE [[file(RPATH_SET FILE "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/bin/legere" NEW_RPATH "\$ORIGIN/../lib/legere")]])
  set_target_properties(legere PROPERTIES INSTALL_RPATH "$ORIGIN/../lib/legere" BUILD_WITH_INSTALL_RPATH ON)
elseif(TARGET legere)
  install(TARGETS legere)
endif()
if(TARGET legere_mpi_plugin)
  install(TARGETS legere_mpi_plugin LIBRARY DESTINATION ${CMAKE_INSTALL_BINDIR})  # Where the program looks.
endif()
