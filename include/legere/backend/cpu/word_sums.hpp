// The arithmetic of small products on words of 32 bits that hold several elements of a sum, in the vectors
// that the build's flags allow. Their members are those of RealSums.
#pragma once

#include <bit>
#include <cstdint>

#include "legere/backend/cpu/small_product.hpp"

namespace legere::cpu {

/// Two bf16 to a word, for a processor that cannot multiply them.
struct WidenedBf16Sums : RealSums<float> {
  static constexpr const char* name = "values widened to fp32";
  using Element = std::uint32_t;

  static void step(Sum& sum, Element a, const Sum& b) {
    const auto lower = [](Words pairs) { return std::bit_cast<Sum>(pairs << 16); };
    const auto upper = [](Words pairs) { return std::bit_cast<Sum>(pairs & 0xFFFF0000U); };
    const auto pairs = std::bit_cast<Words>(b);
    sum = xsimd::fma(lower(Words{} + a), lower(pairs), xsimd::fma(upper(Words{} + a), upper(pairs), sum));
  }
};

#if defined(__AVX2__) && !defined(__AVX512F__)
/// Two 16-bit integers to a word.
struct Avx2ShortSums : RealSums<float> {
  using Element = std::int32_t;
  using Sum = SignedWords;

  float unit;  ///< What 1 in a sum stands for.

  static void start(Sum& sum, const float* /*c*/, bool /*add*/) { sum = Sum{}; }
  static void step(Sum& sum, Element a, const Sum& b) {
    // NOLINTNEXTLINE(portability-simd-intrinsics): xsimd has no widening products.
    sum += std::bit_cast<Sum>(_mm256_madd_epi16(_mm256_set1_epi32(a), std::bit_cast<__m256i>(b)));
    asm("" : "+v"(sum));  // Or the compiler regroups the sums, and runs out of registers.
  }
  void finish(const Sum& sum, float* c, bool add) const {
    store_vector(c, xsimd::fma(to_floats(sum), Vector<float>(unit), add ? load_vector(c) : Vector<float>(0)));
  }
};
#endif

}  // namespace legere::cpu
