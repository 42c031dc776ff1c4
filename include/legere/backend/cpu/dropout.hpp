// Dropout masks, as rows of factors.
#pragma once

#include <algorithm>
#include <cstdint>

#include "legere/backend/cpu/simd.hpp"
#include "legere/backend/cpu/threads.hpp"
#include "legere/core/dropout.hpp"

namespace legere::cpu {

/// factors[i] is the mask's scale or 0, for the elements where `key` crosses each of `other_keys`.
template <class Real>
void dropout_factors(const DropoutMask& mask, std::uint32_t key, const std::uint32_t* other_keys, Index count,
                     Real* factors) {
  const DropoutMask local = mask;  // The stores below could otherwise alias it.
  const auto scale = static_cast<Real>(mask.scale);
#pragma omp simd
  for (Index i = 0; i < count; ++i) factors[i] = local.keeps(key, other_keys[i]) ? scale : Real{0};
}

/// The mask of a [rows, columns] matrix, one row at a time. Each thread needs its own.
template <class Real>
class RowMask {
 public:
  RowMask(const DropoutMask& mask, Index columns) : mask_(mask), factors_(columns, Real{1}) {
    if (!mask.enabled()) return;
    column_keys_.resize(columns);
    for (Index column = 0; column < columns; ++column) {
      column_keys_[column] = mask.column_key(static_cast<std::uint32_t>(column));
    }
  }

  /// Valid until the next call. All ones when the mask is off.
  const Real* factors(Index row) {
    if (mask_.enabled()) {
      dropout_factors(mask_, mask_.row_key(mask_.identities.row<std::uint32_t>(0)[row]), column_keys_.data(),
                      std::ssize(factors_), factors_.data());
    }
    return factors_.data();
  }

 private:
  DropoutMask mask_;
  AlignedVector<std::uint32_t> column_keys_;
  AlignedVector<Real> factors_;
};

/// Calls `body(row, factors)` for each row of x, in the chunks of `for_rows`.
template <class Real, class Body>
void for_masked_rows(int threads, Tensor x, const DropoutMask& mask, const Body& body) {
  run_workers(threads, divide_up(x.rows, rows_per_task), [&] {
    return [&, row_mask = RowMask<Real>(mask, x.columns)](Index task) mutable {
      const Index end = std::min(x.rows, (task + 1) * rows_per_task);
      for (Index row = task * rows_per_task; row < end; ++row) body(row, row_mask.factors(row));
    };
  });
}

template <class T>
void dropout(int threads, Tensor x, const DropoutMask& mask, Tensor y) {
  require_shape("dropout", y, x.rows, x.columns);
  for_masked_rows<RealOf<T>>(threads, x, mask, [&](Index row, const RealOf<T>* factors) {
    const T* in = x.row<T>(row);
    T* out = y.row<T>(row);
    for_lanes<T>(x.columns, [=](Lanes at) { at.put(out, at.of(in) * at.of(factors)); });
  });
}

}  // namespace legere::cpu
