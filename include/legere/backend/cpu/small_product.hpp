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

/// The arithmetic of a block: where its sums start, how they grow, and what they give to c.
template <class Real>
struct RealSums {
  static constexpr Index width = lanes<Real>;
  static constexpr int vectors = lanes<float> == 16 ? 4 : 2;  ///< Across a block. AVX-512 has 32 registers.
  using Element = Real;
  using Result = Real;
  using Sum = Vector<Real>;

  /// Calls `body`, which uses these sums.
  template <class Body>
  [[gnu::always_inline]] static void run(Body body) {
    body();
  }

  template <class Row>
  static void load(Row& into, const void* many) {
    into = load_bits<Row>(many);
  }
  static void start(Sum& sum, const Real* c, bool add) { sum = add ? load_vector(c) : Sum(0); }
  static void step(Sum& sum, Real a, const Sum& b) { sum = xsimd::fma(Sum(a), b, sum); }
  static void finish(const Sum& sum, Real* c, bool /*add*/) { store_vector(c, sum); }
};

/// One block of c, held in registers.
template <int Rows, int Vectors, class Sums, class Element = typename Sums::Element,
          class Result = typename Sums::Result>
[[gnu::always_inline]] inline void multiply_block(Sums sums, Strided<Element> a, const Element* b,
                                                  Index b_stride, Result* c, Index c_stride, Index depth,
                                                  bool add) {
  Sums::run([=]() __attribute__((always_inline)) {
    typename Sums::Sum block[Rows * Vectors];  // NOLINT(modernize-avoid-c-arrays)
    const auto place = [=](int i) { return c + i / Vectors * c_stride + i % Vectors * Sums::width; };
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Vectors; ++i) sums.start(block[i], place(i), add);
    const Element* column = a.data;
    const Element* line = b;
    const auto step = [&]() __attribute__((always_inline)) {
      typename Sums::Sum row[Vectors];  // NOLINT(modernize-avoid-c-arrays)
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums.load(row[v], line + v * Sums::width);
#pragma GCC unroll 24
      for (int i = 0; i < Rows * Vectors; ++i)
        sums.step(block[i], column[i / Vectors * a.row_step], row[i % Vectors]);
      column += a.column_step;
      line += b_stride;
    };
    if constexpr (Sums::vectors == 2) {
#pragma GCC unroll 4
      for (Index k = 0; k < depth; ++k) step();
    } else {
      for (Index k = 0; k < depth; ++k) step();
    }
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Vectors; ++i) sums.finish(block[i], place(i), add);
  });
}

/// The rows of b that one block sums over. They stay in the first cache.
inline constexpr Index depth_at_once = 64;

/// c = a b, or with `add`, c += a b, where a is [c.rows, b.rows].
template <class Sums>
void small_product(Sums sums, Strided<typename Sums::Element> a, Tensor b, Tensor c, bool add) {
  using Real = typename Sums::Result;
  for (Index k = 0; k < b.rows; k += depth_at_once) {
    const Index depth = std::min(depth_at_once, b.rows - k);
    for_row_blocks(c.rows, [&]<int Rows>(std::integral_constant<int, Rows>, Index row) {
      Index column = 0;
      unrolled<3>([&](auto halvings) {
        constexpr int vectors = Sums::vectors >> halvings();
        if constexpr (constexpr Index width = vectors * Sums::width; width >= panel_width<Real>) {
          for (; column + width <= c.columns; column += width) {
            multiply_block<Rows, vectors>(sums, a.from(row, k), b.row<typename Sums::Element>(k) + column,
                                          b.stride, c.row<Real>(row) + column, c.stride, depth, add || k > 0);
          }
        }
      });
    });
  }
}

}  // namespace legere::cpu
