// The arithmetic of small products on words of 32 bits that hold several elements of a sum. Their members are
// those of RealSums.
#pragma once

#include <bit>
#include <cstdint>

#include "legere/backend/cpu/small_product.hpp"

namespace legere::cpu {

// NOLINTBEGIN(portability-simd-intrinsics): xsimd has no widening products.

/// Two bf16 to a word.
struct Bf16Sums : RealSums<float> {
  using Element = std::uint32_t;

  static Words load(const Element* many) { return load_bits<Words>(many); }
  static Words spread(Element one) { return Words{} + one; }

#ifdef __AVX512BF16__
  static constexpr bool native = true;
  static Sum step(const Sum& sum, Words a, Words b) {
    return _mm512_dpbf16_ps(sum, std::bit_cast<__m512bh>(a), std::bit_cast<__m512bh>(b));
  }
#else
  static constexpr bool native = false;
  static Sum step(const Sum& sum, Words a, Words b) {
    const auto lower = [](Words pairs) { return std::bit_cast<Sum>(pairs << 16); };
    const auto upper = [](Words pairs) { return std::bit_cast<Sum>(pairs & 0xFFFF0000U); };
    return xsimd::fma(lower(a), lower(b), xsimd::fma(upper(a), upper(b), sum));
  }
#endif
};

struct IntegerSums {
  using Element = std::int32_t;
  using Sum = SignedWords;

  static Sum start(const void* /*c*/, bool /*add*/) { return Sum{}; }
  static Sum load(const Element* many) { return load_bits<Sum>(many); }
  static Sum spread(Element one) { return Sum{} + one; }
};

#ifdef __AVX512VNNI__
/// Four bytes to a word: unsigned on the left, signed on the right. It only overwrites.
struct ByteSums : IntegerSums {
  using Result = std::int32_t;

  static Sum step(Sum sum, Sum a, Sum b) {
    return std::bit_cast<Sum>(_mm512_dpbusd_epi32(std::bit_cast<__m512i>(sum), std::bit_cast<__m512i>(a),
                                                  std::bit_cast<__m512i>(b)));
  }
  static void finish(Sum sum, Result* c, bool /*add*/) { store_bits(c, sum); }
};
#endif

// On Arm, and on AVX-512 without VNNI, pairs of integers are no faster than floats.
#if defined(__AVX512VNNI__) || (defined(__AVX2__) && !defined(__AVX512F__))
#define LEGERE_HAS_SHORT_SUMS

/// Two 16-bit integers to a word.
struct ShortSums : IntegerSums {
  using Result = float;

  float unit;  ///< What 1 in a sum stands for.

  static Sum step(Sum sum, Sum a, Sum b) {
#ifdef __AVX512VNNI__
    return std::bit_cast<Sum>(_mm512_dpwssd_epi32(std::bit_cast<__m512i>(sum), std::bit_cast<__m512i>(a),
                                                  std::bit_cast<__m512i>(b)));
#else
    sum += std::bit_cast<Sum>(_mm256_madd_epi16(std::bit_cast<__m256i>(a), std::bit_cast<__m256i>(b)));
    asm("" : "+v"(sum));  // Or the compiler regroups the sums, and runs out of registers.
    return sum;
#endif
  }

  void finish(Sum sum, float* c, bool add) const {
    store_vector(c, xsimd::fma(to_floats(sum), Vector<float>(unit), RealSums<float>::start(c, add)));
  }
};
#endif

// NOLINTEND(portability-simd-intrinsics)

}  // namespace legere::cpu
