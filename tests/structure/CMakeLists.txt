# Tests of the source tree itself.

set(amalgamate ${PROJECT_SOURCE_DIR}/cmake/amalgamate.cmake)
add_test(NAME "structure/the single header is up to date" COMMAND ${CMAKE_COMMAND} -D CHECK=ON -P ${amalgamate})
add_test(NAME "structure/folders include only those below them"
  COMMAND ${CMAKE_COMMAND} -D ROOT=${PROJECT_SOURCE_DIR} -P ${CMAKE_CURRENT_SOURCE_DIR}/layering.cmake)
add_test(NAME "structure/both checks catch planted faults"
  COMMAND ${CMAKE_COMMAND} -D ROOT=${CMAKE_CURRENT_BINARY_DIR}/planted -D COMPILER=${CMAKE_CXX_COMPILER}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/planted_faults.cmake)

add_library(legere_must_not_compile OBJECT EXCLUDE_FROM_ALL must_not_compile.cpp)
target_link_libraries(legere_must_not_compile PRIVATE legere::legere)
set_target_properties(legere_must_not_compile PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
add_test(NAME "structure/wrong pipelines and shapes fail to compile, each with its sentence"
  COMMAND ${CMAKE_COMMAND} -D BUILD=${PROJECT_BINARY_DIR} -P ${CMAKE_CURRENT_SOURCE_DIR}/must_not_compile.cmake)

# For the linter; consumers.sh builds it as other projects would.
legere_add_executable(legere_consumer consumer/main.cpp)
set_target_properties(legere_consumer PROPERTIES EXCLUDE_FROM_ALL ON)

# Built by `./run release-check`.
file(GLOB_RECURSE headers RELATIVE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/include/*.hpp)
add_library(legere_headers_alone OBJECT EXCLUDE_FROM_ALL)
foreach(header IN LISTS headers)
  file(CONFIGURE OUTPUT alone/${header}.cpp CONTENT "#include \"${header}\"\n")
  target_sources(legere_headers_alone PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/alone/${header}.cpp)
endforeach()
target_link_libraries(legere_headers_alone PRIVATE legere::legere)
target_compile_options(legere_headers_alone PRIVATE -O0 -Wall -Wextra -Wpedantic -Werror)
set_target_properties(legere_headers_alone PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
