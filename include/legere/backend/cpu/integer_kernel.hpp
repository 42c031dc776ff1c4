// Exact products of the integers that a Quantizer makes, on processors without VNNI.
//
// AVX2 multiplies bytes only into sums of two, in 16 bits. The usual kernel widens each such sum at once,
// which takes a second multiplication, and saturates where the pair is too large. The quantizer's bounds rule
// out saturation, and let a whole run be added up in 16 bits before it is widened. Those sums wrap around on
// the way, which does no harm, because they end within range.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string>

#include "legere/backend/cpu/quantizer.hpp"
#include "legere/backend/cpu/strip_kernel.hpp"

namespace legere::cpu {

using Shorts = std::uint16_t __attribute__((vector_size(sizeof(Words))));
using SignedShorts = std::int16_t __attribute__((vector_size(sizeof(Words))));

/// `step` adds the products of unsigned and signed bytes to partial sums, and `widen` gives each word's
/// total.
struct PortableSteps {
  static constexpr const char* name = "16-bit vectors";
  using Partial = Shorts;

  static Partial step(Partial sums, Words activations, Words weights) {
    const auto a = std::bit_cast<Shorts>(activations);
    const auto w = std::bit_cast<Shorts>(weights);
    const auto upper = [](Shorts pairs) {
      return std::bit_cast<Shorts>(std::bit_cast<SignedShorts>(pairs) >> 8);
    };
    return sums + (a & 0xFF) * upper(w << 8) + (a >> 8) * upper(w);
  }
  static SignedWords widen(Partial sums) {
    const auto both = std::bit_cast<Words>(sums);
    return (std::bit_cast<SignedWords>(both << 16) >> 16) + (std::bit_cast<SignedWords>(both) >> 16);
  }
};

#if defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__))
// NOLINTBEGIN(portability-simd-intrinsics): xsimd has no widening products.
struct NativeSteps {
  using Partial = Shorts;
#ifdef __AVX512BW__
  static constexpr const char* name = "AVX-512";
  using Register = __m512i;
  static Register pairs(Register a, Register w) { return _mm512_maddubs_epi16(a, w); }
  static Register totals(Register sums) { return _mm512_madd_epi16(sums, _mm512_set1_epi16(1)); }
#else
  static constexpr const char* name = "AVX2";
  using Register = __m256i;
  static Register pairs(Register a, Register w) { return _mm256_maddubs_epi16(a, w); }
  static Register totals(Register sums) { return _mm256_madd_epi16(sums, _mm256_set1_epi16(1)); }
#endif

  static Partial step(Partial sums, Words activations, Words weights) {
    sums +=
        std::bit_cast<Shorts>(pairs(std::bit_cast<Register>(activations), std::bit_cast<Register>(weights)));
    asm("" : "+v"(sums));  // Or the compiler regroups the sums, and runs out of registers.
    return sums;
  }
  static SignedWords widen(Partial sums) {
    return std::bit_cast<SignedWords>(totals(std::bit_cast<Register>(sums)));
  }
};
// NOLINTEND(portability-simd-intrinsics)
#elif defined(__ARM_FEATURE_DOTPROD)
struct NativeSteps {
  static constexpr const char* name = "Arm's dot products";
  using Partial = SignedWords;

  static Partial step(Partial sums, Words activations, Words weights) {
    return std::bit_cast<Partial>(vdotq_s32(std::bit_cast<int32x4_t>(sums),
                                            std::bit_cast<int8x16_t>(activations ^ zero_activations),
                                            std::bit_cast<int8x16_t>(weights)));
  }
  static SignedWords widen(Partial sums) { return sums; }
};
#else
using NativeSteps = PortableSteps;
#endif

/// A strip is a row of panels. For each run a panel holds the values from which its partial sums start, which
/// take the activations' 128 off again, and then each of the run's words for every column.
template <class Steps>
class VectorIntegerKernel final : public StripKernel {
 public:
  std::string description() const override { return concat("our own, on ", Steps::name); }
  Tiling tiling() const override { return {strip_width, block_rows, 64 * block_rows}; }
  Index strip_words(Index words) const override { return strip_width * with_starts(words); }

  [[gnu::flatten]] void pack_strip(Tensor weights, Tensor strip) const override {
    auto* to = strip.row<std::uint32_t>(0);
    for (Index left = 0; left < strip_width; left += width) {
      for (Index first = 0; first < weights.columns; first += words_per_run, to += run_size) {
        for (const Index side : {Index{0}, lanes<float>}) {
          for (Index word = 0; word < words_per_run; word += lanes<float>) {
            transpose_words(
                [=](Index i) {
                  return load_bits<Words>(weights.row<std::uint32_t>(left + side + i) + first + word);
                },
                to + (word + 1) * width + side, width);
          }
          Partial excess{};
          for (Index i = 1; i <= words_per_run; ++i)
            excess = Steps::step(excess, Words{} + zero_activations, load_bits<Words>(to + i * width + side));
          store_bits(to + side, -excess);
        }
      }
    }
  }

  [[gnu::flatten]] void multiply(const Tensor& activations, const Tensor& strip, const Tensor& sums,
                                 const Tensor& upcoming) const override {
    for_row_blocks(activations.rows, [&](auto rows, Index row) {
      for (Index left = 0; left < strip_width; left += width) {
        // A few lines at a time: the processor would stall on more misses than it can track.
        if (left < upcoming.columns)
          prefetch(upcoming.column_range(left, std::min(width, upcoming.columns - left)));
        multiply_panel<rows()>(activations.row<std::uint32_t>(row), activations.columns,
                               strip.row<std::uint32_t>(0) + left * with_starts(activations.columns),
                               sums.row<std::int32_t>(row) + left);
      }
    });
  }

 private:
  using Partial = typename Steps::Partial;
  static constexpr Index strip_width = 64;
  static constexpr Index width = panel_width<float>;
  static constexpr Index run_size = (words_per_run + 1) * width;

  static constexpr Index with_starts(Index words) { return words + words / words_per_run; }

  template <int Rows>
  [[gnu::flatten, gnu::noinline]] static void multiply_panel(const std::uint32_t* a, Index words,
                                                             const std::uint32_t* panel, std::int32_t* sums) {
    SignedWords totals[Rows][2];  // NOLINT(modernize-avoid-c-arrays)
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) totals[r][0] = totals[r][1] = SignedWords{};
    for (const std::uint32_t* const end = a + words; a < end; a += words_per_run, panel += run_size) {
      Partial left[Rows];   // NOLINT(modernize-avoid-c-arrays)
      Partial right[Rows];  // NOLINT(modernize-avoid-c-arrays)
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) {
        left[r] = load_bits<Partial>(panel);
        right[r] = load_bits<Partial>(panel + lanes<float>);
      }
#pragma GCC unroll 16
      for (Index i = 0; i < words_per_run; ++i) {
        const auto w_left = load_bits<Words>(panel + (i + 1) * width);
        const auto w_right = load_bits<Words>(panel + (i + 1) * width + lanes<float>);
#pragma GCC unroll 6
        for (int r = 0; r < Rows; ++r) {
          const Words four = Words{} + a[r * words + i];
          left[r] = Steps::step(left[r], four, w_left);
          right[r] = Steps::step(right[r], four, w_right);
        }
      }
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) {
        totals[r][0] += Steps::widen(left[r]);
        totals[r][1] += Steps::widen(right[r]);
      }
    }
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      store_bits(sums + r * strip_width, totals[r][0]);
      store_bits(sums + r * strip_width + lanes<float>, totals[r][1]);
    }
  }
};

}  // namespace legere::cpu
