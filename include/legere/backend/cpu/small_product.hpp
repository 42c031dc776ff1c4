// Products of matrices that fit in a core's cache, as one head's attention needs them. At these sizes a
// BLAS call spends much of its time packing; this kernel reads its operands where they lie.
#pragma once

#include <algorithm>

#include "legere/backend/cpu/simd.hpp"

namespace legere::cpu {

/// The fewest columns that a small product computes at once. Its operands are padded to a multiple of it.
template <class Real>
inline constexpr Index panel_width = 2 * lanes<Real>;

/// Element (r, c) is data[r * row_step + c * column_step], which makes a transpose free.
template <class Real>
struct Strided {
  const Real* data;
  Index row_step;
  Index column_step;

  static Strided of(Tensor matrix, bool transposed) {
    return {matrix.row<Real>(0), transposed ? 1 : matrix.stride, transposed ? matrix.stride : 1};
  }
  Strided from(Index row, Index column) const {
    return {data + row * row_step + column * column_step, row_step, column_step};
  }
};

/// Six rows of two vectors leave four of AVX2's sixteen registers for operands. AVX-512 has twice as many.
inline constexpr int block_rows = 6;
inline constexpr int block_vectors = lanes<float> == 16 ? 4 : 2;

template <class Real>
inline constexpr Index block_width = block_vectors * lanes<Real>;

/// Covers the rows with blocks, and calls `body(height as a constant, first row)` on each.
template <class Body>
void for_row_blocks(Index rows, const Body& body) {
  Index row = 0;
  const auto take = [&](auto height) {
    for (; row + height() <= rows; row += height()) body(height, row);
  };
  take(std::integral_constant<int, block_rows>{});
  take(std::integral_constant<int, 4>{});
  take(std::integral_constant<int, 2>{});
  take(std::integral_constant<int, 1>{});
}

/// The arithmetic of a block: where its sums start, how they grow, and what they give to c.
template <class Real>
struct RealSums {
  using Element = Real;
  using Result = Real;
  using Sum = Vector<Real>;

  static Sum start(const Real* c, bool add) { return add ? load_vector(c) : Sum(0); }
  static Sum load(const Real* many) { return load_vector(many); }
  static Sum spread(Real one) { return Sum(one); }
  static Sum step(const Sum& sum, const Sum& a, const Sum& b) { return xsimd::fma(a, b, sum); }
  static void finish(const Sum& sum, Real* c, bool /*add*/) { store_vector(c, sum); }
};

/// One block of c, held in registers.
template <int Rows, int Vectors, class Sums, class Element = typename Sums::Element,
          class Result = typename Sums::Result>
[[gnu::always_inline]] inline void multiply_block(Sums sums, Strided<Element> a, const Element* b,
                                                  Index b_stride, Result* c, Index c_stride, Index depth,
                                                  bool add) {
  typename Sums::Sum block[Rows * Vectors];  // NOLINT(modernize-avoid-c-arrays)
  const auto place = [=](int i) { return c + i / Vectors * c_stride + i % Vectors * lanes<Result>; };
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i) block[i] = sums.start(place(i), add);
  const Element* column = a.data;
  const auto step = [&]() __attribute__((always_inline)) {
    decltype(sums.load(b)) row[Vectors];  // NOLINT(modernize-avoid-c-arrays)
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) row[v] = sums.load(b + v * lanes<Result>);
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Vectors; ++i)
      block[i] = sums.step(block[i], sums.spread(column[i / Vectors * a.row_step]), row[i % Vectors]);
    column += a.column_step;
    b += b_stride;
  };
  if constexpr (Vectors == 2) {
#pragma GCC unroll 4
    for (Index k = 0; k < depth; ++k) step();
  } else {
    for (Index k = 0; k < depth; ++k) step();
  }
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i) sums.finish(block[i], place(i), add);
}

/// The rows of b that one block sums over. They stay in the first cache.
inline constexpr Index depth_at_once = 64;

/// c = a b, or with `add`, c += a b, where a is [c.rows, b.rows].
template <class Sums>
void small_product(Sums sums, Strided<typename Sums::Element> a, Tensor b, Tensor c, bool add) {
  using Real = typename Sums::Result;
  for (Index k = 0; k < b.rows; k += depth_at_once) {
    const Index depth = std::min(depth_at_once, b.rows - k);
    for_row_blocks(c.rows, [&](auto rows, Index row) {
      Index column = 0;
      const auto take = [&](auto vectors) {
        for (; column + vectors() * lanes<Real> <= c.columns; column += vectors() * lanes<Real>) {
          multiply_block<rows(), vectors()>(sums, a.from(row, k), b.row<typename Sums::Element>(k) + column,
                                            b.stride, c.row<Real>(row) + column, c.stride, depth,
                                            add || k > 0);
        }
      };
      take(std::integral_constant<int, block_vectors>{});
      if constexpr (block_vectors > 2) take(std::integral_constant<int, 2>{});
    });
  }
}

}  // namespace legere::cpu
