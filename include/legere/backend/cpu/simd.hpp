// Vectors of the width that the compiler flags allow: loads and stores in any storage type, and elementary
// functions. Arithmetic is in fp32 (or fp64); bf16 exists only in memory.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <numbers>
#include <type_traits>
#include <utility>
#include <xsimd/xsimd.hpp>

#include "legere/core/tensor.hpp"

namespace legere::cpu {

/// The type in which values stored as T are computed.
template <class T>
using RealOf = std::conditional_t<std::is_same_v<const T, const double>, double, float>;

template <class T>
using Vector = xsimd::batch<RealOf<T>>;

template <class T>
inline constexpr Index lanes = Vector<T>::size;

template <class To, class From>
To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<From, Bfloat16>) {
    return value.value();
  } else if constexpr (std::is_same_v<To, Bfloat16>) {
    return Bfloat16::from(static_cast<float>(value));
  } else {
    return static_cast<To>(value);
  }
}

// xsimd converts between widths through memory, so bf16 uses the compilers' own vectors.
using Halves = std::uint16_t __attribute__((vector_size(2 * lanes<float>)));
using Words = std::uint32_t __attribute__((vector_size(4 * lanes<float>)));
using SignedWords = std::int32_t __attribute__((vector_size(sizeof(Words))));

/// A whole vector of any kind, from unaligned memory.
template <class To>
[[gnu::always_inline]] inline To load_bits(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

[[gnu::always_inline]] inline Vector<float> to_floats(SignedWords integers) {
  using Floats = float __attribute__((vector_size(sizeof(Words))));
  return std::bit_cast<Vector<float>>(__builtin_convertvector(integers, Floats));
}

template <class T>
[[gnu::always_inline]] inline Vector<T> load_vector(const T* from) {
  if constexpr (std::is_same_v<T, Bfloat16>) {
    return std::bit_cast<Vector<float>>(__builtin_convertvector(load_bits<Halves>(from), Words) << 16);
  } else {
    return Vector<T>::load_unaligned(from);
  }
}

template <class T>
[[gnu::always_inline]] inline void store_vector(T* to, const Vector<T>& values) {
  if constexpr (std::is_same_v<T, Bfloat16>) {
    const Halves halves =
        __builtin_convertvector(round_to_upper_half(std::bit_cast<Words>(values)) >> 16, Halves);
    std::memcpy(to, &halves, sizeof halves);
  } else {
    values.store_unaligned(to);
  }
}

/// One vector's worth of a row. The last one may be short: it loads zeros and stores nothing past the end.
struct Lanes {
  Index first;
  Index count;

  template <class T>
  [[gnu::always_inline]] Vector<T> of(const T* row) const {
    if (count == lanes<T>) [[likely]] {
      return load_vector(row + first);
    }
    std::array<T, lanes<T>> padded{};
    std::memcpy(padded.data(), row + first, count * sizeof(T));
    return load_vector(padded.data());
  }

  template <class T>
  [[gnu::always_inline]] void put(T* row, const Vector<T>& values) const {
    if (count == lanes<T>) [[likely]] {
      return store_vector(row + first, values);
    }
    std::array<T, lanes<T>> padded;
    store_vector(padded.data(), values);
    std::memcpy(row + first, padded.data(), count * sizeof(T));
  }

  /// `values`, with zeros past the end of the row.
  template <class Real>
  [[gnu::always_inline]] xsimd::batch<Real> within(const xsimd::batch<Real>& values) const {
    std::array<Real, lanes<Real>> each;
    store_vector(each.data(), values);
    return Lanes{0, count}.of(each.data());
  }
};

/// Calls `body(Lanes)` along a row. The body is inlined twice, so the loop over whole vectors has no
/// branches.
template <class T, class Body>
[[gnu::flatten]] inline void for_lanes(Index columns, const Body& body) {
  Index first = 0;
  for (; first + lanes<T> <= columns; first += lanes<T>) body(Lanes{first, lanes<T>});
  if (first < columns) body(Lanes{first, columns - first});
}

/// Calls `body` with the constants 0 to Count - 1. Unlike a loop, this lets an array stay in registers.
template <int Count, class Body>
[[gnu::always_inline]] inline void unrolled(const Body& body) {
  [&]<int... I>(std::integer_sequence<int, I...>) {
    (body(std::integral_constant<int, I>{}), ...);
  }(std::make_integer_sequence<int, Count>{});
}

/// The elementary functions that core/formulas.hpp asks for. Their fp32 forms are good to a few parts in
/// 10^7.
template <class Real>
struct Math {
  using V = xsimd::batch<Real>;

  static V constant(double value) { return V(static_cast<Real>(value)); }
  static V sqrt(const V& x) { return xsimd::sqrt(x); }
  static V step(const V& x) { return xsimd::select(x > constant(0), constant(1), constant(0)); }

  /// For x up to 80. In fp32 it is 0 below -50, which keeps slow subnormal numbers out of the products.
  static V exp(const V& x) {
    if constexpr (std::is_same_v<Real, double>) {
      return xsimd::exp(x);
    } else {
      return exp_by_series(x, 1.0, 1.0, 1.0 / 2, 1.0 / 6, 1.0 / 24, 1.0 / 120, 1.0 / 720);
    }
  }

  static V sigmoid(const V& x) {
    const V small = exp(-xsimd::abs(x));
    return xsimd::select(x < constant(0), small, constant(1)) / (constant(1) + small);
  }

  /// Φ(x). The fp32 form is a minimax fit up to ±5.3, beyond which it leaves [0, 1] for good. It does without
  /// exp(-x² / 2), whose long chain of steps would keep the processor waiting.
  static V normal_cdf(const V& x, const V& /*bell*/) {
    if constexpr (std::is_same_v<Real, double>) {
      return constant(0.5) + constant(0.5) * xsimd::erf(x * constant(1 / std::numbers::sqrt2));
    } else {
      const V square = xsimd::min(x * x, constant(36));
      const V above = polynomial(square, 0.398942254, 0.0329358614, 0.00462799883, 0.000160335404,
                                 6.37907574e-06, 2.40502761e-08);
      const V below =
          polynomial(square, 1.0, 0.24922419, 0.0281388701, 0.00183657651, 7.13526599e-05, 1.23716871e-06);
      return half_plus(x, above / below);
    }
  }

 protected:
  /// 1/2 + x slope, kept within [0, 1].
  static V half_plus(const V& x, const V& slope) {
    return xsimd::min(xsimd::max(xsimd::fma(x, slope, constant(0.5)), constant(0)), constant(1));
  }

  /// e^x = 2^n e^r with |r| <= ln 2 / 2, given a polynomial for e^r.
  template <class... Coefficients>
  static V exp_by_series(const V& x, Coefficients... series) {
    const V rounder =
        constant(0x1.8p23 + 127);  // Adding it rounds, and leaves 2^n's exponent in the lowest bits.
    const V shifted = xsimd::fma(x, constant(std::numbers::log2e), rounder);
    const V r = xsimd::fma(shifted - rounder, constant(-std::numbers::ln2), x);
    const V power = std::bit_cast<V>(std::bit_cast<Words>(shifted) << 23);
    return xsimd::select(x < constant(-50), constant(0), polynomial(r, series...) * power);
  }

  /// Horner's rule, lowest coefficient first.
  template <class... Higher>
  static V polynomial([[maybe_unused]] const V& x, double lowest, Higher... higher) {
    if constexpr (sizeof...(higher) == 0) {
      return constant(lowest);
    } else {
      return xsimd::fma(polynomial(x, higher...), x, constant(lowest));
    }
  }
};

/// For values that are about to be rounded to integers, which hides errors of 1e-4.
struct QuickMath : Math<float> {
  static V exp(const V& x) { return exp_by_series(x, 1.0, 1.0001959, 0.50413124, 0.16517984); }

  /// A minimax fit up to ±4.3, which gives GELU to within 5e-5.
  static V normal_cdf(const V& x, const V& /*bell*/) {
    return half_plus(
        x, polynomial(x * x, 0.398852986, -0.0662256331, 0.00973095831, -0.00108065491, 8.84825472e-05,
                      -5.1254857e-06, 1.96353253e-07, -4.41987979e-09, 4.39695478e-11));
  }
};

/// Calls `body(T{})` with the type that `type` names, which must be Stored or its RealOf.
template <class Stored, class Body>
void with_element_type(DType type, const Body& body) {
  if (type == dtype_of<Stored>) return body(Stored{});
  require(type == dtype_of<RealOf<Stored>>, "a ", name_of(dtype_of<Stored>), " device cannot compute on ",
          name_of(type));
  body(RealOf<Stored>{});
}

}  // namespace legere::cpu
