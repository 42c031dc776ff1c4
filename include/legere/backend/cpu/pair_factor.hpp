// Small products in 16-bit integers, for the attention of a quantized encoder. x86 multiplies two of them
// where it would one float. Each matrix has one scale, which comes from its largest magnitude.
//
// A word holds elements i and i + depth / 2 of a sum, so packing a matrix moves nothing between lanes.
// A block adds up 128 products in 32 bits, so the steps of the two sides may multiply to 2^24.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#include "legere/backend/cpu/libraries.hpp"
#include "legere/backend/cpu/plain_factor.hpp"

namespace legere::cpu {

// On Arm, and on AVX-512 without VNNI, pairs are no faster than floats.
#if defined(__AVX512VNNI__) || (defined(__AVX2__) && !defined(__AVX512F__))

struct PairSums {
  using Element = std::int32_t;
  using Result = float;
  using Sum = SignedWords;

  float unit;  ///< What 1 in a sum stands for.

  static Sum start(const float* /*c*/, bool /*add*/) { return Sum{}; }
  static Sum load(const Element* many) { return load_bits<Sum>(many); }
  static Sum spread(Element one) { return Sum{} + one; }

  // NOLINTBEGIN(portability-simd-intrinsics): xsimd has no widening products.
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
  // NOLINTEND(portability-simd-intrinsics)

  Vector<float> finish(Sum sum, const float* c, bool add) const {
    return xsimd::fma(to_floats(sum), Vector<float>(unit), RealSums<float>::start(c, add));
  }
};

/// Its members are those of PlainFactor.
class PairFactor {
 public:
  using Functions = QuickMath;

  PairFactor(Index rows, Index columns) : storage_(1, divide_up(rows, 2) * columns) {}

  void along_rows(Tensor matrix, Rounding rounding) {
    const Index half = matrix.columns / 2;
    round(matrix.column_range(0, half), matrix.column_range(half, half), unit_for(matrix, rounding));
    down_ = false;
  }

  void down_columns(Tensor matrix, Index depth, Rounding rounding) {
    const Index half = divide_up(depth, 2);
    const Index upper = std::min(half, matrix.rows);
    round(matrix.row_range(0, upper), matrix.row_range(upper, matrix.rows - upper),
          unit_for(matrix, rounding));
    down_ = true;
  }

  void multiply(const PairFactor& b, Tensor c, bool add) const {
    small_product(PairSums{unit_ * b.unit_}, Strided<std::int32_t>::of(words_, down_), b.words_, c, add);
  }

 private:
  /// Not finite if some value is not. As integers, the bits of magnitudes keep their order, with NaN on top.
  [[gnu::flatten]] static float unit_for(Tensor matrix, Rounding rounding) {
    auto bound = static_cast<float>(rounding.bound);
    if (bound == 0) {
      using Bits = xsimd::batch<std::int32_t>;
      Bits largest(0);
      for (Index row = 0; row < matrix.rows; ++row) {
        const float* values = matrix.row<float>(row);
#pragma GCC unroll 2
        for (Index i = 0; i < matrix.columns; i += lanes<float>)
          largest = xsimd::max(largest, std::bit_cast<Bits>(xsimd::abs(load_vector(values + i))));
      }
      const auto each = std::bit_cast<std::array<std::int32_t, lanes<float>>>(largest);
      bound = std::bit_cast<float>(*std::ranges::max_element(each));
    }
    constexpr float least = 1e-18F;  // Keeps the product of two units a normal number.
    return std::max(bound / static_cast<float>(rounding.steps), least);
  }

  /// `high` may lack rows at its end.
  [[gnu::flatten]] void round(Tensor low, Tensor high, float unit) {
    unit_ = unit;
    words_ = storage_.view().column_range(0, low.size()).reshaped(low.rows, low.columns);
    const Vector<float> inverse(1 / unit);
    const auto integers = [inverse](const float* values) {
      const Vector<float> rounder(0x1.8p23F);  // Adding it leaves the integer in the lowest bits.
      return std::bit_cast<Words>(xsimd::fma(load_vector(values), inverse, rounder));
    };
    for (Index row = 0; row < low.rows; ++row) {
      const float* first = low.row<float>(row);
      const float* second = row < high.rows ? high.row<float>(row) : nullptr;
      auto* to = words_.row<std::int32_t>(row);
#pragma GCC unroll 2
      for (Index i = 0; i < low.columns; i += lanes<float>) {
        const Words pairs =
            (integers(first + i) & 0xFFFFU) | (second != nullptr ? integers(second + i) << 16 : Words{});
        std::memcpy(to + i, &pairs, sizeof pairs);
      }
    }
  }

  Scratch<std::int32_t> storage_;
  Tensor words_{};
  float unit_ = 0;
  bool down_ = false;
};

#else

struct PairFactor : PlainFactor<float> {
  using Functions = QuickMath;
  using PlainFactor::PlainFactor;
};

#endif

}  // namespace legere::cpu
