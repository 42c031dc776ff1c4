# The numbered examples. Each would spend its time compiling the same header, so they are tested as one program,
# which takes a lesson's name.

list(FILTER legere_examples INCLUDE REGEX "^[0-9]")
set(includes "")
set(calls "")
foreach(lesson IN LISTS legere_examples)
  # The variable takes the `int` before `main`.
  string(APPEND includes "#define main() unused_${lesson}; void run_${lesson}()  // NOLINT\n"
    "#include \"${PROJECT_SOURCE_DIR}/examples/${lesson}.cpp\"\n#undef main\n")
  string(APPEND calls "  if (std::string_view(arguments[1]) == \"${lesson}\") run_${lesson}();\n")
  add_test(NAME lessons/${lesson} COMMAND ${CMAKE_COMMAND} -D PROGRAM=$<TARGET_FILE:lessons> -D LESSON=${lesson}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/check.cmake)
  set_tests_properties(lessons/${lesson} PROPERTIES SKIP_REGULAR_EXPRESSION SKIPPED: ENVIRONMENT OMP_WAIT_POLICY=passive)
endforeach()
file(CONFIGURE OUTPUT lessons.cpp CONTENT "${includes}int main(int /*count*/, char** arguments) {\n${calls}}\n")

legere_add_executable(lessons ${CMAKE_CURRENT_BINARY_DIR}/lessons.cpp)
target_link_libraries(lessons PRIVATE $<TARGET_NAME_IF_EXISTS:legere_cuda>)
target_compile_options(lessons PRIVATE $<$<CONFIG:Release>:-O1>)
add_dependencies(legere_tests lessons)
