// Dropout, residual and LayerNorm in one visit to each row, forward and backward.
//
//     s = dropout(x) + residual       n = (s - mean) / deviation       y = gain n + shift
//     d_n = gain d_y                  d_s = (d_n - mean(d_n) - n mean(d_n n)) / deviation
#pragma once

#include <cmath>

#include "legere/backend/cpu/dropout.hpp"
#include "legere/backend/cpu/libraries.hpp"
#include "legere/backend/cpu/rows.hpp"
#include "legere/backend/cpu/shuffle.hpp"
#include "legere/core/device.hpp"

namespace legere::cpu {

template <class T>
void norm(int threads, const NormArguments& a) {
  using Real = RealOf<T>;
  using V = Vector<T>;
  const Index columns = a.x.columns;
  require_shape("norm", a.y, a.x.rows, columns);
  require_shape("norm", a.gain, 1, columns);
  const Real* gain = a.gain.row<Real>(0);
  const Real* shift = a.shift.row<Real>(0);

  for_masked_rows<Real>(threads, a.x, a.dropout, [&](Index row, const Real* factors) {
    T* x = a.x.row<T>(row);
    const T* residual = a.residual ? a.residual.row<T>(row) : nullptr;
    T* y = a.y.row<T>(row);
    // The row stays in the first cache, and rebuilding s from it spares a rounding to bf16.
    const auto sum = [=](Lanes at) {
      const V branch = at.of(x) * at.of(factors);
      return residual != nullptr ? branch + at.of(residual) : branch;
    };

    const Real mean = sum_along<T>(columns, sum) / static_cast<Real>(columns);
    const Real variance = sum_along<T>(columns,
                                       [&](Lanes at) {
                                         const V centred = at.within(sum(at) - V(mean));
                                         return centred * centred;
                                       }) /
                          static_cast<Real>(columns);
    const Real scale = 1 / std::sqrt(variance + static_cast<Real>(a.epsilon));

    const bool keep = static_cast<bool>(a.statistics);
    for_lanes<T>(columns, [=](Lanes at) {
      const V s = sum(at);
      if (keep) at.put(x, s);
      at.put(y, (s - V(mean)) * V(scale) * at.of(gain) + at.of(shift));
    });
    if (keep) {
      a.statistics.row<Real>(row)[0] = mean;
      a.statistics.row<Real>(row)[1] = scale;
    }
  });
}

template <class T>
void norm_backward(int threads, const NormArguments& a, const NormGradients& d) {
  using Real = RealOf<T>;
  using V = Vector<T>;
  const Index columns = a.x.columns;
  require_shape("norm, backward", d.y, a.x.rows, columns);
  const Real* gain = a.gain.row<Real>(0);

  // Each chunk of rows sums the gradients of gain and shift into a row of its own.
  Scratch<Real> partial(divide_up(a.x.rows, rows_per_task), 2 * columns);
  zero(partial.view());

  for_masked_rows<Real>(threads, a.x, a.dropout, [&](Index row, const Real* factors) {
    const T* s = a.x.row<T>(row);
    T* d_y = d.y.row<T>(row);
    T* d_x = d.x ? d.x.row<T>(row) : nullptr;
    Real* d_gain = partial[row / rows_per_task];
    Real* d_shift = d_gain + columns;
    const V mean(a.statistics.row<Real>(row)[0]);
    const V scale(a.statistics.row<Real>(row)[1]);

    V plain(0);
    V weighted(0);
    for_lanes<T>(columns, [&](Lanes at) {
      const V n = (at.of(s) - mean) * scale;
      const V incoming = at.of(d_y);
      at.put(d_gain, at.of(d_gain) + incoming * n);
      at.put(d_shift, at.of(d_shift) + incoming);
      plain += incoming * at.of(gain);
      weighted += incoming * at.of(gain) * n;
    });
    const V plain_mean(sum_of_lanes(plain) / static_cast<Real>(columns));
    const V weighted_mean(sum_of_lanes(weighted) / static_cast<Real>(columns));

    for_lanes<T>(columns, [=](Lanes at) {
      const V n = (at.of(s) - mean) * scale;
      const V d_s = (at.of(d_y) * at.of(gain) - plain_mean - n * weighted_mean) * scale;
      at.put(d_y, d_s);
      if (d_x != nullptr) at.put(d_x, d_s * at.of(factors));
    });
  });
  add_column_sums<Real>(partial.view().column_range(0, columns), d.gain);
  add_column_sums<Real>(partial.view().column_range(columns, columns), d.shift);
}

}  // namespace legere::cpu
