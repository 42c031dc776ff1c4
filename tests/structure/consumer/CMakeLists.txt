# A project of its own. ../consumers.sh writes way.cmake, from a block of the manual.
cmake_minimum_required(VERSION 4.4)
project(consumer LANGUAGES CXX)

add_executable(app main.cpp)
target_compile_options(app PRIVATE -Wall -Wextra -Wpedantic -Werror)
include(way.cmake)
