// The arithmetic of small products on AVX-512's dot products, which are two to four times as fast as AVX2's.
// Every x86 build has them, whatever its flags, and asks the processor before it uses them. Their members are
// those of RealSums.
//
// `run` inlines a block into a function that may use the instructions. Vectors pass by reference,
// since a build that inlines nothing would otherwise call between two conventions.
#pragma once

#ifdef __x86_64__

#include <immintrin.h>

#include <cstdint>

#include "legere/core/tensor.hpp"

namespace legere::cpu {

// NOLINTBEGIN(portability-simd-intrinsics): xsimd has no widening products.
/// Lane is what the instruction sums in. If a sum changed its type within a loop, GCC would spill it.
template <class Lane>
struct Avx512Sums {
  static constexpr Index width = 16;
  static constexpr int vectors = 4;
  using Element = std::int32_t;
  // NOLINTNEXTLINE(modernize-use-using): GCC ignores the attribute on a dependent alias.
  typedef Lane Bits __attribute__((vector_size(64)));

  struct alignas(64) Sum {
    Bits bits;
  };

  [[gnu::target("avx512f")]] static void load(Sum& into, const void* many) {
    into.bits = reinterpret_cast<Bits>(_mm512_loadu_si512(many));
  }
  [[gnu::target("avx512f")]] static void start(Sum& sum, const void* c, bool add) {
    sum.bits = add ? reinterpret_cast<Bits>(_mm512_loadu_si512(c)) : Bits{};
  }
  [[gnu::target("avx512f")]] static void finish(const Sum& sum, void* c, bool /*add*/) {
    _mm512_storeu_si512(c, reinterpret_cast<__m512i>(sum.bits));
  }
};

/// Two bf16 to a word.
struct Bf16Sums : Avx512Sums<float> {
  static constexpr const char* name = "AVX512-BF16";
  using Result = float;

  static bool suits_processor() { return __builtin_cpu_supports("avx512bf16"); }

  template <class Body>
  [[gnu::target("avx512bw,avx512bf16"), gnu::flatten]] static void run(Body body) {
    body();
  }

  [[gnu::target("avx512bw,avx512bf16")]] static void step(Sum& sum, Element a, const Sum& b) {
    sum.bits = _mm512_dpbf16_ps(sum.bits, reinterpret_cast<__m512bh>(_mm512_set1_epi32(a)),
                                reinterpret_cast<__m512bh>(b.bits));
  }
};

struct VnniSums : Avx512Sums<std::int32_t> {
  static constexpr const char* name = "AVX512-VNNI";

  static bool suits_processor() { return __builtin_cpu_supports("avx512vnni"); }

  template <class Body>
  [[gnu::target("avx512bw,avx512vnni"), gnu::flatten]] static void run(Body body) {
    body();
  }
};

/// Four bytes to a word: unsigned on the left, signed on the right.
struct ByteSums : VnniSums {
  using Result = std::int32_t;

  [[gnu::target("avx512bw,avx512vnni")]] static void step(Sum& sum, Element a, const Sum& b) {
    sum.bits = reinterpret_cast<Bits>(_mm512_dpbusd_epi32(
        reinterpret_cast<__m512i>(sum.bits), _mm512_set1_epi32(a), reinterpret_cast<__m512i>(b.bits)));
  }
};

/// Two 16-bit integers to a word.
struct ShortSums : VnniSums {
  using Result = float;

  float unit;  ///< What 1 in a sum stands for.

  [[gnu::target("avx512bw,avx512vnni")]] static void start(Sum& sum, const float* /*c*/, bool /*add*/) {
    sum.bits = Bits{};
  }
  [[gnu::target("avx512bw,avx512vnni")]] static void step(Sum& sum, Element a, const Sum& b) {
    sum.bits = reinterpret_cast<Bits>(_mm512_dpwssd_epi32(
        reinterpret_cast<__m512i>(sum.bits), _mm512_set1_epi32(a), reinterpret_cast<__m512i>(b.bits)));
  }
  [[gnu::target("avx512bw,avx512vnni")]] void finish(const Sum& sum, float* c, bool add) const {
    const __m512 whole = __builtin_convertvector(sum.bits, __m512);
    _mm512_storeu_ps(
        c, _mm512_fmadd_ps(whole, _mm512_set1_ps(unit), add ? _mm512_loadu_ps(c) : _mm512_setzero_ps()));
  }
};
// NOLINTEND(portability-simd-intrinsics)

}  // namespace legere::cpu

#endif
