// Products of matrices that fit in a core's cache, as one head's attention needs them. At these sizes a
// BLAS call spends much of its time packing; this kernel reads its operands where they lie.
#pragma once

#include <algorithm>

#include "legere/backend/cpu/simd.hpp"

namespace legere::cpu {

/// The number of columns that a small product computes at once. Its operands are padded to a multiple of it.
template <class Real>
inline constexpr Index panel_width = 2 * lanes<Real>;

/// Element (r, c) is data[r * row_step + c * column_step], which makes a transpose free.
template <class Real>
struct Strided {
  const Real* data;
  Index row_step;
  Index column_step;

  Strided from(Index row, Index column) const {
    return {data + row * row_step + column * column_step, row_step, column_step};
  }
};

/// Six rows of two vectors leave four of AVX2's sixteen registers for operands.
inline constexpr int block_rows = 6;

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

/// One block of c, held in registers.
template <int Rows, class Real>
[[gnu::always_inline]] inline void multiply_block(Strided<Real> a, const Real* b, Index b_stride, Real* c,
                                                  Index c_stride, Index depth, bool add) {
  using V = Vector<Real>;
  V left[Rows];   // NOLINT(modernize-avoid-c-arrays)
  V right[Rows];  // NOLINT(modernize-avoid-c-arrays)
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
    left[r] = add ? load_vector(c + r * c_stride) : V(0);
    right[r] = add ? load_vector(c + r * c_stride + lanes<Real>) : V(0);
  }
  const Real* column = a.data;
#pragma GCC unroll 4
  for (Index k = 0; k < depth; ++k, column += a.column_step, b += b_stride) {
    const V b_left = load_vector(b);
    const V b_right = load_vector(b + lanes<Real>);
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const V factor(column[r * a.row_step]);
      left[r] = xsimd::fma(factor, b_left, left[r]);
      right[r] = xsimd::fma(factor, b_right, right[r]);
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
    store_vector(c + r * c_stride, left[r]);
    store_vector(c + r * c_stride + lanes<Real>, right[r]);
  }
}

/// c = a b, or with `add`, c += a b, where a is [c.rows, b.rows].
template <class Real>
void small_product(Strided<Real> a, Tensor b, Tensor c, bool add) {
  constexpr Index depth_at_once = 64;  // Keeps the slice of b in the first cache.
  for (Index k = 0; k < b.rows; k += depth_at_once) {
    const Index depth = std::min(depth_at_once, b.rows - k);
    for_row_blocks(c.rows, [&](auto rows, Index row) {
      for (Index column = 0; column < c.columns; column += panel_width<Real>) {
        multiply_block<rows()>(a.from(row, k), b.row<Real>(k) + column, b.stride, c.row<Real>(row) + column,
                               c.stride, depth, add || k > 0);
      }
    });
  }
}

}  // namespace legere::cpu
