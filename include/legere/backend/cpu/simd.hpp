// Vectors of the width that the compiler flags allow: loads and stores in any storage type.
// Arithmetic is in fp32 (or fp64); bf16 exists only in memory.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>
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

/// A load that straddles two cache lines costs twice.
template <class T>
using AlignedVector = std::vector<T, xsimd::aligned_allocator<T, 64>>;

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

template <class From>
[[gnu::always_inline]] inline void store_bits(void* to, const From& value) {
  std::memcpy(to, &value, sizeof value);
}

/// Words of two bf16 each, cut off and not rounded.
[[gnu::always_inline]] inline Words upper_halves(const Vector<float>& low, const Vector<float>& high) {
  return std::bit_cast<Words>(low) >> 16 | (std::bit_cast<Words>(high) & 0xFFFF0000U);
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
#ifdef __AVX512BF16__
    store_bits(to, _mm512_cvtneps_pbh(values));  // NOLINT(portability-simd-intrinsics)
#else
    store_bits(to, __builtin_convertvector(round_to_upper_half(std::bit_cast<Words>(values)) >> 16, Halves));
#endif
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

/// Calls `body(T{})` with the type that `type` names, which must be Stored or its RealOf.
template <class Stored, class Body>
void with_element_type(DType type, const Body& body) {
  if (type == dtype_of<Stored>) return body(Stored{});
  require(type == dtype_of<RealOf<Stored>>, "a ", name_of(dtype_of<Stored>), " device cannot compute on ",
          name_of(type));
  body(RealOf<Stored>{});
}

}  // namespace legere::cpu
