// Moving values between the lanes of vectors: butterflies, and the transpose of a matrix.
#pragma once

#include <array>
#include <bit>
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

/// Calls `body(LanePairs{}, distance)` for the distances 1, 2, 4 and so on, up to half a vector.
template <class Real, int Distance = 1, class Body>
[[gnu::always_inline]] inline void for_lane_pairs(const Body& body) {
  if constexpr (Distance < lanes<Real>) {
    body(LanePairs<Distance, lanes<Real>>{}, Distance);
    for_lane_pairs<Real, 2 * Distance>(body);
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
      std::array<Vector<T>, side> square;
#pragma GCC unroll 16
      for (Index i = 0; i < side; ++i)
        square[i] = load_vector(from.row<T>(top + i) + left) * Vector<T>(factor);
      for_lane_pairs<Real>([&]<class Pairs>(Pairs, int distance) {
#pragma GCC unroll 16
        for (Index i = 0; i < side; ++i) {
          if ((i & distance) != 0) continue;
          const Vector<T> lower = shuffled<Pairs::lower_of_both>(square[i], square[i + distance]);
          square[i + distance] = shuffled<Pairs::upper_of_both>(square[i], square[i + distance]);
          square[i] = lower;
        }
      });
#pragma GCC unroll 16
      for (Index i = 0; i < side; ++i) store_vector(to.row<Real>(left + i) + top, square[i]);
    }
  }
  for (Index row = 0; row < from.rows; ++row) {
    for (Index column = row < whole_rows ? whole_columns : 0; column < from.columns; ++column)
      to.row<Real>(column)[row] = factor * convert<Real>(from.row<T>(row)[column]);
  }
}

}  // namespace legere::cpu
