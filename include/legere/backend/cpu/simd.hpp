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

template <class T>
[[gnu::always_inline]] inline Vector<T> load_vector(const T* from) {
  if constexpr (std::is_same_v<T, Bfloat16>) {
    Halves halves;
    std::memcpy(&halves, from, sizeof halves);
    return std::bit_cast<Vector<float>>(__builtin_convertvector(halves, Words) << 16);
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

template <class Real>
Real sum_of_lanes(const xsimd::batch<Real>& values) {
  std::array<Real, lanes<Real>> each;
  store_vector(each.data(), values);
  for (Index width = lanes<Real> / 2; width > 0; width /= 2) {
    for (Index i = 0; i < width; ++i) each[i] += each[i + width];
  }
  return each[0];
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
      // e^x = 2^n e^r with |r| <= ln 2 / 2. Adding 1.5 * 2^23 rounds, and leaves n in the lowest bits.
      const V rounder = constant(0x1.8p23);
      const V shifted = xsimd::fma(x, constant(std::numbers::log2e), rounder);
      const V r = xsimd::fma(shifted - rounder, constant(-std::numbers::ln2), x);
      const V series = polynomial(r, 1.0, 1.0, 1.0 / 2, 1.0 / 6, 1.0 / 24, 1.0 / 120, 1.0 / 720);
      const V power = std::bit_cast<V>((std::bit_cast<Words>(shifted) + 127U) << 23);
      return xsimd::select(x < constant(-50), constant(0), series * power);
    }
  }

  static V sigmoid(const V& x) {
    const V small = exp(-xsimd::abs(x));
    return xsimd::select(x < constant(0), small, constant(1)) / (constant(1) + small);
  }

  /// Φ(x), given bell = exp(-x² / 2). The fp32 form is Abramowitz and Stegun's 26.2.17.
  static V normal_cdf(const V& x, [[maybe_unused]] const V& bell) {
    if constexpr (std::is_same_v<Real, double>) {
      return constant(0.5) + constant(0.5) * xsimd::erf(x * constant(1 / std::numbers::sqrt2));
    } else {
      constexpr double density = std::numbers::inv_sqrtpi / std::numbers::sqrt2;
      const V t = constant(1) / xsimd::fma(xsimd::abs(x), constant(0.2316419), constant(1));
      const V tail = bell * t *
                     polynomial(t, 0.319381530 * density, -0.356563782 * density, 1.781477937 * density,
                                -1.821255978 * density, 1.330274429 * density);
      return xsimd::select(x < constant(0), tail, constant(1) - tail);
    }
  }

 protected:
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

/// Calls `body(T{})` with the type that `type` names, which must be Stored or its RealOf.
template <class Stored, class Body>
void with_element_type(DType type, const Body& body) {
  if (type == dtype_of<Stored>) return body(Stored{});
  require(type == dtype_of<RealOf<Stored>>, "a ", name_of(dtype_of<Stored>), " device cannot compute on ",
          name_of(type));
  body(RealOf<Stored>{});
}

}  // namespace legere::cpu
