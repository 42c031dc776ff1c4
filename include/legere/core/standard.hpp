// The language that the library needs. The headers that nvcc compiles, in backend/cuda and core, keep to
// C++20.
#pragma once

#if __cplusplus < 202302L
#error "legere needs C++23: compile with -std=c++23, on GCC 16 or later"
#endif
