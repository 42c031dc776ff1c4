# Checks the compiler's output on must_not_compile.cpp. One run serves all cases, because a compiler carries
# on after a failed static_assert.

execute_process(COMMAND ${CMAKE_COMMAND} --build ${BUILD} --target legere_must_not_compile
  OUTPUT_VARIABLE output ERROR_VARIABLE output)
file(READ ${CMAKE_CURRENT_LIST_DIR}/must_not_compile.cpp source)
string(REGEX MATCHALL "// \"[^\"\n]+\"" cases "${source}")
if(NOT cases)
  message(FATAL_ERROR "must_not_compile.cpp has no cases")
endif()
foreach(case IN LISTS cases)
  string(REGEX REPLACE "// \"(.*)\"" "\\1" sentence "${case}")
  # The compiler also quotes the source, so look only at its verdicts.
  if(NOT output MATCHES "static.assert[^\n]* failed[^\n]*${sentence}")
    message(FATAL_ERROR "${output}\nThe compiler did not say: ${sentence}")
  endif()
endforeach()
string(REGEX MATCHALL ": error: " errors "${output}")
list(LENGTH errors errors)
list(LENGTH cases cases)
if(NOT errors EQUAL cases)
  message(FATAL_ERROR "${output}\nThe compiler gave ${errors} errors for ${cases} mistakes")
endif()
