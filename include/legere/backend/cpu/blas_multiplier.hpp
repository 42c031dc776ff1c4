// Products on OpenBLAS, through xtensor-blas.
//
// The result is cut into one tile for each thread, and each tile is one single-threaded call. Threads then
// meet only at the end, and each applies the activation to what it has just written.
#pragma once

#include <algorithm>
#include <string>

#include "legere/backend/cpu/activation.hpp"
#include "legere/backend/cpu/libraries.hpp"
#include "legere/backend/cpu/memory.hpp"
#include "legere/backend/cpu/product.hpp"
#include "legere/backend/cpu/threads.hpp"

namespace legere::cpu {

template <class Real>
class BlasMultiplier final : public Multiplier {
 public:
  explicit BlasMultiplier(int threads) : threads_(threads) {}

  std::string description() const override {
    return concat("OpenBLAS, ", openblas_get_corename(), " kernels");
  }

  Operand pack(const OwnedTensor& weight) const override { return {weight.view, weight.storage}; }

  void multiply(const Product& p) const override {
    p.check_shapes();
    if (p.c.size() == 0) return;
    const auto [height, width] = tile_shape(p.c.rows, p.c.columns);
    const Index across = divide_up(p.c.columns, width);
    for_chunks(threads_, divide_up(p.c.rows, height) * across, 1,
               [&, height = height, width = width](Index task, Index) {
                 const Index top = task / across * height;
                 const Index left = task % across * width;
                 const Index rows = std::min(height, p.c.rows - top);
                 const Index columns = std::min(width, p.c.columns - left);
                 Product tile = p;
                 tile.a = p.transpose_a ? p.a.column_range(top, rows) : p.a.row_range(top, rows);
                 tile.b = p.transpose_b ? p.b.row_range(left, columns) : p.b.column_range(left, columns);
                 tile.c = p.c.row_range(top, rows).column_range(left, columns);
                 if (p.before_activation)
                   tile.before_activation =
                       p.before_activation.row_range(top, rows).column_range(left, columns);
                 if (p.bias) tile.bias = p.bias.column_range(left, columns);
                 multiply_tile(tile);
               });
  }

 private:
  /// A tile packs its rows of a and its columns of b, so the grid with the least height + width wins.
  std::pair<Index, Index> tile_shape(Index rows, Index columns) const {
    std::pair best{rows, columns};
    for (int down = 1; down <= threads_; ++down) {
      if (threads_ % down != 0) continue;
      const Index height = round_up(divide_up(rows, down), 4);
      const Index width = round_up(divide_up(columns, threads_ / down), 16);
      if (height + width < best.first + best.second) best = {height, width};
    }
    return best;
  }

  static void multiply_tile(const Product& p) {
    const Tensor c = p.before_activation ? p.before_activation : p.c;
    // BLAS clears c before it adds to it; starting from the bias instead costs no further pass.
    if (p.bias) {
      for (Index row = 0; row < c.rows; ++row) copy(p.bias, c.row_range(row, 1));
    }
    const auto operation = [](bool transpose) { return transpose ? cxxblas::Trans : cxxblas::NoTrans; };
    cxxblas::gemm<int>(cxxblas::RowMajor, operation(p.transpose_a), operation(p.transpose_b),
                       static_cast<int>(c.rows), static_cast<int>(c.columns), static_cast<int>(p.depth()),
                       Real{1}, p.a.row<const Real>(0), static_cast<int>(p.a.stride), p.b.row<const Real>(0),
                       static_cast<int>(p.b.stride), p.add || p.bias ? Real{1} : Real{0}, c.row<Real>(0),
                       static_cast<int>(c.stride));
    if (p.activation != Activation::none) activate_rows<Real>(p.activation, c, p.c);
  }

  int threads_;
};

}  // namespace legere::cpu
