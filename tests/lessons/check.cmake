# Runs ${LESSON}, which checks its own conclusion, and compares what it prints with the copy here.
# Numbers with a decimal point may differ. With UPDATE set in the environment, it writes that copy instead, and
# the manual's charts.
cmake_minimum_required(VERSION 4.4)

if(LESSON STREQUAL "01_answer" AND NOT "$ENV{LEGERE_HUB_TESTS}")
  message("SKIPPED: it downloads a checkpoint; set LEGERE_HUB_TESTS=1")
  return()
endif()

set(stored ${CMAKE_CURRENT_LIST_DIR}/${LESSON}.txt)
file(MAKE_DIRECTORY ${LESSON})
execute_process(COMMAND ${PROGRAM} ${LESSON} WORKING_DIRECTORY ${LESSON} OUTPUT_VARIABLE printed ECHO_OUTPUT_VARIABLE
  COMMAND_ERROR_IS_FATAL ANY)
if("$ENV{UPDATE}")
  file(WRITE ${stored} "${printed}")
  file(GLOB charts ${LESSON}/*.svg)
  file(COPY ${charts} DESTINATION ${CMAKE_CURRENT_LIST_DIR}/../../docs/figures)
endif()

file(READ ${stored} expected)
foreach(text printed expected)
  string(REGEX REPLACE " *-?[0-9]+\\.[0-9]+" " #" ${text} "${${text}}")
endforeach()
if(NOT printed STREQUAL expected)
  message(FATAL_ERROR "${LESSON} should have printed what ${stored} holds")
endif()
