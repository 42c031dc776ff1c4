// Rows of fp32 as rows of 8-bit integers with one scale each: a token's activations, or a channel's weights.
//
// A few input channels of a trained encoder are tens of times larger than the rest, and would take the whole
// range. Both operands are therefore changed first, in a way that leaves their product as it was:
//
//     x' = H (x ∘ d)        w' = H (w / d) / n        x' · w' = x · w
//
// H is the Hadamard transform on blocks of n channels, which spreads an outlier over its block (Ashkboos et
// al. 2024, QuaRot). d shrinks the channels that the weights make little use of, and has random signs,
// without which H would gather a row's mean into one place.
//
// The scale leaves room for arithmetic in 16 bits. A row is cut into runs of 64 integers, each of two halves:
//   - every integer is within ±127;
//   - every half has a length (2-norm) of at most 181, so by Cauchy and Schwarz the dot product of two
//     halves is within ±32,761;
//   - the weights i and i + 16 of a half sum to within ±128, so their dot product with two unsigned bytes is
//     within ±32,640.
// Word i of a run's 16 holds the integers i, i + 16, i + 32 and i + 48, from its lowest byte up.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "legere/backend/cpu/libraries.hpp"
#include "legere/backend/cpu/shuffle.hpp"
#include "legere/core/random.hpp"

namespace legere::cpu {

inline constexpr Index run_length = 64;
inline constexpr Index words_per_run = run_length / 4;
/// Four activations of zero. Activations are stored unsigned, with 128 added; weights are signed.
inline constexpr std::uint32_t zero_activations = 0x80808080U;

constexpr Index words_for(Index columns) { return divide_up(columns, run_length) * words_per_run; }

/// The n of the Hadamard transform.
constexpr Index rotation_size(Index columns) {
  const Index padded = round_up(columns, run_length);
  return std::min<Index>(padded & -padded, 256);
}

/// The factors by which each input channel is multiplied before the rotation.
struct ChannelFactors {
  AlignedVector<float> of_activations{};  ///< d
  AlignedVector<float> of_weights{};      ///< 1 / (d n)

  /// `squares` are the sums of each input channel's squared weights.
  static ChannelFactors balancing(const std::vector<float>& squares) {
    const float largest = std::max(*std::ranges::max_element(squares), std::numeric_limits<float>::min());
    ChannelFactors factors = signs(std::ssize(squares));
    for (std::size_t i = 0; i < squares.size(); ++i) {
      // The column's length to the power 3/4. The best power is 1/2 if the activations are all of one size,
      // and 1 if they are large just where the weights are small.
      const float size = std::pow(std::max(squares[i] / largest, 1e-12F), 0.375F);
      factors.of_activations[i] *= size;
      factors.of_weights[i] /= size;
    }
    return factors;
  }

  static ChannelFactors signs(Index channels) {
    const auto n = static_cast<float>(rotation_size(channels));
    ChannelFactors factors;
    for (Index i = 0; i < channels; ++i) {
      const float d = (RandomKey{}[i].bits & 1U) != 0 ? 1 : -1;
      factors.of_activations.push_back(d);
      factors.of_weights.push_back(d / n);
    }
    return factors;
  }
};

/// Each thread needs its own.
class Quantizer {
 public:
  explicit Quantizer(const ChannelFactors& factors)
      : factors_(&factors),
        columns_(std::ssize(factors.of_weights)),
        rotated_(std::clamp<Index>(2048 / columns_, 1, 8), round_up(columns_, run_length)) {}

  /// These two give each row `words_for(columns)` words and a scale, which is NaN if the row is not finite.
  void activations(Tensor rows, Tensor words, float* scales) { quantize<false>(rows, words, scales); }
  void weights(Tensor rows, Tensor words, float* scales) { quantize<true>(rows, words, scales); }

 private:
  using V = Vector<float>;
  static constexpr Index width = lanes<float>;
  static constexpr Index quarter = words_per_run;

  /// A scale ends a long chain of steps, so short rows go through each stage a few at a time.
  template <bool Weights>
  void quantize(Tensor rows, Tensor words, float* scales) {
    const float* factors = (Weights ? factors_->of_weights : factors_->of_activations).data();
    const Index at_once = rotated_.view().rows;
    for (Index first = 0; first < rows.rows; first += at_once) {
      const Index count = std::min(at_once, rows.rows - first);
      for (Index i = 0; i < count; ++i) rotate(rows.row<float>(first + i), factors, rotated_[i]);
      for (Index i = 0; i < count; ++i) scales[first + i] = scale<Weights>(rotated_[i]);
      for (Index i = 0; i < count; ++i)
        round(rotated_[i], scales[first + i], Weights ? zero_activations : 0,
              words.row<std::uint32_t>(first + i));
    }
  }

  /// The transform across `Count` vectors, which lie `step` apart in `out`. All stay in registers.
  template <int Count, class Read>
  static void butterflies(const Read& read, float* out, Index step) {
    std::array<V, Count> values;
    unrolled<Count>([&](auto i) { values[i] = read(i); });
    unrolled<std::countr_zero(unsigned{Count})>([&](auto stage) {
      unrolled<Count>([&](auto i) {
        if constexpr (constexpr int partner = i ^ (1 << stage); partner > i) {
          const V sum = values[i] + values[partner];
          values[partner] = values[i] - values[partner];
          values[i] = sum;
        }
      });
    });
    unrolled<Count>([&](auto i) { store_vector(out + i * step, values[i]); });
  }

  static void rotate_run(const float* in, const float* factors, float* out) {
    const auto within_vector = [=](Index i) {
      V v = load_vector(in + i * width) * load_vector(factors + i * width);
      for_lane_pairs<float>([&]<class Pairs>(Pairs) {
        v = xsimd::fma(v, shuffled<Pairs::upper_from_second>(V(1), V(-1)), shuffled<Pairs::partner>(v, v));
      });
      return v;
    };
    butterflies<run_length / width>(within_vector, out, width);
  }

  /// The last stages of the transform, across each `Runs` runs.
  template <int Runs>
  void join_runs(float* row) const {
    float* const end = row + rotated_.stride();
    for (float* block = row; block < end; block += Runs * run_length) {
      for (float* at = block; at < block + run_length; at += width)
        butterflies<Runs>([=](Index i) { return load_vector(at + i * run_length); }, at, run_length);
    }
  }

  [[gnu::flatten]] void rotate(const float* row, const float* factors, float* out) const {
    const Index whole = columns_ - columns_ % run_length;
    for (Index first = 0; first < whole; first += run_length)
      rotate_run(row + first, factors + first, out + first);
    if (whole < columns_) {
      std::array<float, 2 * run_length> padded{};
      std::copy(row + whole, row + columns_, padded.begin());
      std::copy(factors + whole, factors + columns_, padded.begin() + run_length);
      rotate_run(padded.data(), padded.data() + run_length, out + whole);
    }
    if (rotation_size(columns_) == 2 * run_length) join_runs<2>(out);
    if (rotation_size(columns_) == 4 * run_length) join_runs<4>(out);
  }

  /// The least scale that keeps the bounds. Rounding adds up to sqrt(32) / 2 to a length, and 1 to a pair.
  template <bool BoundsPairs>
  [[gnu::flatten]] float scale(const float* row) const {
    V largest(0);  // All three are of squares.
    V longest(0);
    V total(0);
    const float* const end = row + rotated_.stride();
    const auto squares_of = [&](const float* half) {
      V squares(0);
      V own_largest(0);
      unrolled<quarter / width>([&](auto i) {
        const V first = load_vector(half + i * width);
        const V second = load_vector(half + quarter + i * width);
        const V first_square = first * first;
        const V second_square = second * second;
        V most = xsimd::max(first_square, second_square);
        if constexpr (BoundsPairs) most = xsimd::max(most, (first + second) * (first + second));
        squares = i == 0 ? first_square + second_square : squares + (first_square + second_square);
        own_largest = i == 0 ? most : xsimd::max(own_largest, most);
      });
      largest = xsimd::max(largest, own_largest);
      return squares;
    };
    for (const float* run = row; run < end; run += run_length) {
      // The two halves go into the even and the odd lanes of one vector, and are summed together.
      using Neighbours = LanePairs<1, width>;
      const V lower = squares_of(run);
      const V upper = squares_of(run + 2 * quarter);
      V squares = shuffled<Neighbours::lower_of_both>(lower, upper) +
                  shuffled<Neighbours::upper_of_both>(lower, upper);
      for_lane_pairs<float, 2>(
          [&]<class Pairs>(Pairs) { squares += shuffled<Pairs::partner>(squares, squares); });
      longest = xsimd::max(longest, squares);
      total += squares;
    }
    const V scale =
        xsimd::sqrt(across_lanes(xsimd::max(largest * V(1.0F / (127 * 127)), longest * V(1.0F / (178 * 178))),
                                 [](const V& a, const V& b) { return xsimd::max(a, b); }));
    constexpr float least = 1e-18F;  // What is too small to be squared must round to 0.
    return std::isfinite(total.get(0) + total.get(1)) ? std::max(scale.get(0), least)
                                                      : std::numeric_limits<float>::quiet_NaN();
  }

  [[gnu::flatten]] void round(const float* row, float scale, std::uint32_t flipped_bits,
                              std::uint32_t* words) const {
    const V inverse(1 / scale);
    const V rounder(0x1p23F + 128);  // Adding it leaves the integer, plus 128, in the lowest byte.
    const float* const end = row + rotated_.stride();
    for (const float* run = row; run < end; run += run_length, words += words_per_run) {
#pragma GCC unroll 4
      for (Index i = 0; i < quarter; i += width) {
        const auto byte = [&](Index j) {
          return std::bit_cast<Words>(xsimd::fma(load_vector(run + j * quarter + i), inverse, rounder));
        };
        store_bits(words + i,
                   ((byte(0) & 0xFFU) | byte(1) << 8 | byte(2) << 16 | byte(3) << 24) ^ flipped_bits);
      }
    }
  }

  const ChannelFactors* factors_;
  Index columns_;
  Scratch<float> rotated_;
};

}  // namespace legere::cpu
