// Small products on words of two 16-bit numbers, of which x86 multiplies two where it would one float: bf16
// on a bf16 device, and integers for the attention of a quantized encoder.
//
// A word holds elements i and i + depth / 2 of a sum, so packing a matrix moves nothing between lanes.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "legere/backend/cpu/avx512_sums.hpp"
#include "legere/backend/cpu/libraries.hpp"
#include "legere/backend/cpu/plain_factor.hpp"
#include "legere/backend/cpu/word_sums.hpp"

namespace legere::cpu {

/// Its members are those of PlainFactor. Pairs is a way to round one matrix.
template <class Pairs>
class PairFactor {
 public:
  using Functions = QuickMath;

  PairFactor(Index rows, Index columns) : storage_(1, divide_up(rows, 2) * columns) {}

  void along_rows(Tensor matrix, Rounding rounding) {
    const Index half = matrix.columns / 2;
    round(matrix.column_range(0, half), matrix.column_range(half, half), Pairs(matrix, rounding));
    down_ = false;
  }

  void down_columns(Tensor matrix, Index depth, Rounding rounding) {
    const Index half = divide_up(depth, 2);
    const Index upper = std::min(half, matrix.rows);
    round(matrix.row_range(0, upper), matrix.row_range(upper, matrix.rows - upper), Pairs(matrix, rounding));
    down_ = true;
  }

  void multiply(const PairFactor& b, Tensor c, bool add) const {
    pairs_.with_sums(b.pairs_, [&]<class Sums>(Sums sums) {
      small_product(sums, Strided<typename Sums::Element>::of(words_, down_), b.words_, c, add);
    });
  }

 private:
  /// `high` may lack rows at its end.
  [[gnu::flatten]] void round(Tensor low, Tensor high, Pairs pairs) {
    pairs_ = pairs;
    words_ = storage_.view().column_range(0, low.size()).reshaped(low.rows, low.columns);
    for (Index row = 0; row < low.rows; ++row) {
      const float* first = low.row<float>(row);
      const float* second = row < high.rows ? high.row<float>(row) : nullptr;
      auto* to = words_.row<std::int32_t>(row);
#pragma GCC unroll 2
      for (Index i = 0; i < low.columns; i += lanes<float>)
        store_bits(to + i, pairs(load_vector(first + i),
                                 second != nullptr ? load_vector(second + i) : Vector<float>(0)));
    }
  }

  Scratch<std::int32_t> storage_;
  Tensor words_{};
  Pairs pairs_{};
  bool down_ = false;
};

struct Bf16Pairs {
  Bf16Pairs() = default;
  Bf16Pairs(Tensor /*matrix*/, Rounding /*unused*/) {}

  /// Ties round away from zero.
  Words operator()(const Vector<float>& low, const Vector<float>& high) const {
    const auto raised = [](const Vector<float>& values) {
      return std::bit_cast<Vector<float>>(std::bit_cast<Words>(values) + 0x8000U);
    };
    return upper_halves(raised(low), raised(high));
  }

  /// Calls `body` with the arithmetic for a product with another matrix.
  template <class Body>
  static void with_sums(Bf16Pairs /*other*/, const Body& body) {
#ifdef __x86_64__
    if (Bf16Sums::suits_processor()) return body(Bf16Sums{});
#endif
    body(WidenedBf16Sums{});
  }
};

using Bf16Factor = PairFactor<Bf16Pairs>;

// On Arm, and on AVX-512 without VNNI, pairs of integers are no faster than floats.
#if defined(__AVX512VNNI__) || (defined(__AVX2__) && !defined(__AVX512F__))

/// A matrix has one scale, which comes from its largest magnitude. A block adds up 128 products in 32 bits,
/// so the steps of the two sides may multiply to 2^24.
class ShortPairs {
 public:
  ShortPairs() = default;
  ShortPairs(Tensor matrix, Rounding rounding) {
    constexpr float least = 1e-18F;  // Keeps the product of two units a normal number.
    const float bound = rounding.bound > 0 ? static_cast<float>(rounding.bound) : largest_magnitude(matrix);
    unit_ = std::max(bound / static_cast<float>(rounding.steps), least);
    inverse_ = 1 / unit_;
  }

  Words operator()(const Vector<float>& low, const Vector<float>& high) const {
    const auto integers = [this](const Vector<float>& values) {
      const Vector<float> rounder(0x1.8p23F);  // Adding it leaves the integer in the lowest bits.
      return std::bit_cast<Words>(xsimd::fma(values, Vector<float>(inverse_), rounder));
    };
    return (integers(low) & 0xFFFFU) | integers(high) << 16;
  }

  template <class Body>
  void with_sums(ShortPairs other, const Body& body) const {
#ifndef __AVX512VNNI__
    if (!ShortSums::suits_processor()) return body(Avx2ShortSums{{}, unit_ * other.unit_});
#endif
    body(ShortSums{{}, unit_ * other.unit_});
  }

 private:
  /// Not finite if some value is not. As integers, the bits of magnitudes keep their order, with NaN on top.
  [[gnu::flatten]] static float largest_magnitude(Tensor matrix) {
    using Bits = xsimd::batch<std::int32_t>;
    Bits largest(0);
    for (Index row = 0; row < matrix.rows; ++row) {
      const float* values = matrix.row<float>(row);
#pragma GCC unroll 2
      for (Index i = 0; i < matrix.columns; i += lanes<float>)
        largest = xsimd::max(largest, std::bit_cast<Bits>(xsimd::abs(load_vector(values + i))));
    }
    const auto each = std::bit_cast<std::array<std::int32_t, lanes<float>>>(largest);
    return std::bit_cast<float>(*std::ranges::max_element(each));
  }

  float unit_ = 0;
  float inverse_ = 0;
};

using ShortFactor = PairFactor<ShortPairs>;

#else

struct ShortFactor : PlainFactor<float> {
  using Functions = QuickMath;
  using PlainFactor::PlainFactor;
};

#endif

}  // namespace legere::cpu
