// Moving values between the lanes of vectors: butterflies, sums, and the transpose of a matrix.
#pragma once

#include <array>
#include <bit>
#include <functional>
#include <type_traits>
#include <utility>

#include "legere/backend/cpu/simd.hpp"

namespace legere::cpu {

/// Lane i of the result is lane Source(i) of `a` and `b` laid end to end.
template <auto Source, class Real>
[[gnu::always_inline]] inline xsimd::batch<Real> shuffled(const xsimd::batch<Real>& a,
                                                          const xsimd::batch<Real>& b) {
  // NOLINTNEXTLINE(modernize-use-using): GCC ignores the attribute on a dependent alias.
  typedef Real Native __attribute__((vector_size(sizeof(xsimd::batch<Real>))));
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return std::bit_cast<xsimd::batch<Real>>(
        __builtin_shufflevector(std::bit_cast<Native>(a), std::bit_cast<Native>(b), Source(Lane)...));
  }(std::make_integer_sequence<int, lanes<Real>>{});
}

template <int Distance, int Lanes>
struct LanePairs {
  static constexpr int partner(int lane) { return lane ^ Distance; }
  static constexpr int lower_of_both(int lane) {
    return (lane & Distance) == 0 ? lane : Lanes + lane - Distance;
  }
  static constexpr int upper_of_both(int lane) { return lower_of_both(lane) + Distance; }
  static constexpr int upper_from_second(int lane) { return (lane & Distance) == 0 ? lane : Lanes + lane; }
};

/// Calls `body(LanePairs{})` for the distances 1, 2, 4 and so on, up to half a vector.
template <class Real, int Distance = 1, class Body>
[[gnu::always_inline]] inline void for_lane_pairs(const Body& body) {
  if constexpr (Distance < lanes<Real>) {
    body(LanePairs<Distance, lanes<Real>>{});
    for_lane_pairs<Real, 2 * Distance>(body);
  }
}

/// Every lane of the result has all lanes of `values`, combined.
template <class Real, class Combine>
[[gnu::flatten]] inline xsimd::batch<Real> across_lanes(xsimd::batch<Real> values, const Combine& combine) {
  for_lane_pairs<Real>(
      [&]<class Pairs>(Pairs) { values = combine(values, shuffled<Pairs::partner>(values, values)); });
  return values;
}

template <class Real>
Real sum_of_lanes(const xsimd::batch<Real>& values) {
  return across_lanes(values, std::plus{}).get(0);
}

/// The sum of `term(Lanes)` along a row, in four parts so that an addition does not wait for the one before.
template <class T, class Term>
[[gnu::flatten]] inline RealOf<T> sum_along(Index columns, const Term& term) {
  std::array<Vector<T>, 4> parts;
  unrolled<4>([&](auto i) { parts[i] = Vector<T>(0); });
  Index first = 0;
  for (; first + 4 * lanes<T> <= columns; first += 4 * lanes<T>)
    unrolled<4>([&](auto i) { parts[i] += term(Lanes{first + i * lanes<T>, lanes<T>}); });
  Vector<T> total = (parts[0] + parts[1]) + (parts[2] + parts[3]);
  for_lanes<T>(columns - first, [&](Lanes at) { total += term(Lanes{first + at.first, at.count}); });
  return sum_of_lanes(total);
}

/// Calls `write(i, column i)` on the square whose rows are `read(i)`.
template <class Real, class Read, class Write>
[[gnu::flatten]] inline void transpose_square(const Read& read, const Write& write) {
  constexpr int side = lanes<Real>;
  std::array<Vector<Real>, side> square;
  unrolled<side>([&](auto i) { square[i] = read(i); });
  for_lane_pairs<Real>([&]<class Pairs>(Pairs) {
    unrolled<side>([&](auto i) {
      if constexpr (Pairs::partner(i) > i) {
        const Vector<Real> lower = shuffled<Pairs::lower_of_both>(square[i], square[Pairs::partner(i)]);
        square[Pairs::partner(i)] = shuffled<Pairs::upper_of_both>(square[i], square[Pairs::partner(i)]);
        square[i] = lower;
      }
    });
  });
  unrolled<side>([&](auto i) { write(i, square[i]); });
}

/// The square whose rows are the Words `read(i)`.
template <class Read>
[[gnu::flatten]] inline void transpose_words(const Read& read, std::uint32_t* to, Index stride) {
  transpose_square<float>([&](Index i) { return std::bit_cast<Vector<float>>(read(i)); },
                          [=](Index i, const Vector<float>& column) { store_bits(to + i * stride, column); });
}

/// Both sides are multiples of a vector.
inline void transpose_words(Tensor from, Tensor to) {
  for (Index top = 0; top < from.rows; top += lanes<float>) {
    for (Index left = 0; left < from.columns; left += lanes<float>) {
      transpose_words([=](Index i) { return load_bits<Words>(from.row<std::uint32_t>(top + i) + left); },
                      to.row<std::uint32_t>(left) + top, to.stride);
    }
  }
}

/// to = (factor * from)ᵀ, on the calling thread.
template <class T>
[[gnu::flatten]] void transpose(Tensor from, Tensor to, RealOf<T> factor = 1) {
  using Real = RealOf<T>;
  constexpr Index side = lanes<T>;
  const Index whole_rows = from.rows - from.rows % side;
  const Index whole_columns = from.columns - from.columns % side;
  for (Index left = 0; left < whole_columns; left += side) {
    for (Index top = 0; top < whole_rows; top += side) {
      transpose_square<Real>(
          [=](Index i) { return load_vector(from.row<T>(top + i) + left) * Vector<T>(factor); },
          [=](Index i, const Vector<T>& column) { store_vector(to.row<Real>(left + i) + top, column); });
    }
  }
  for (Index row = whole_columns < from.columns ? 0 : whole_rows; row < from.rows; ++row) {
    for (Index column = row < whole_rows ? whole_columns : 0; column < from.columns; ++column)
      to.row<Real>(column)[row] = factor * convert<Real>(from.row<T>(row)[column]);
  }
}

}  // namespace legere::cpu
