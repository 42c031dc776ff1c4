// The CPU backend, compiled once for the program, the examples and the tests.
#include "legere/backend/cpu/cpu.hpp"

namespace legere {

template struct Cpu<Precision::automatic>;
template struct Cpu<Fp32>;
template struct Cpu<Bf16>;
template struct Cpu<Fp64>;
template struct Cpu<Int8>;
template struct Cpu<Int8Training>;

}  // namespace legere
