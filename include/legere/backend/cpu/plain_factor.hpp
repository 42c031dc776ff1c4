// One side of a small product: a matrix, and whether the product sums along its rows or down its columns.
// This form reads the matrix where it lies. pair_factor.hpp has the other, which rounds it.
#pragma once

#include "legere/backend/cpu/math.hpp"
#include "legere/backend/cpu/small_product.hpp"

namespace legere::cpu {

/// For a side that is rounded to integers: their largest, and a bound on the values, if one is known.
struct Rounding {
  int steps = 0;
  double bound = 0;
};

template <class Real>
class PlainFactor {
 public:
  using Functions = Math<Real>;

  /// The largest matrix that it will be given.
  PlainFactor(Index /*rows*/, Index /*columns*/) {}

  /// The columns are whole panels.
  void along_rows(Tensor matrix, Rounding /*unused*/) { *this = {matrix, false}; }
  /// `depth` is the other side's; rows that this one lacks count as zeros.
  void down_columns(Tensor matrix, Index /*depth*/, Rounding /*unused*/) { *this = {matrix, true}; }

  /// c = this b, or with `add`, c += this b. The sums run down b's columns.
  void multiply(const PlainFactor& b, Tensor c, bool add) const {
    small_product(RealSums<Real>{}, Strided<Real>::of(matrix_, down_), b.matrix_, c, add);
  }

 private:
  PlainFactor(Tensor matrix, bool down) : matrix_(matrix), down_(down) {}

  Tensor matrix_{};
  bool down_ = false;
};

}  // namespace legere::cpu
