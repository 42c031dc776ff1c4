// Dropout, residual and LayerNorm in one visit to each row, forward and backward.
//
//     s = dropout(x) + residual       n = (s - mean) / deviation       y = gain n + shift
//     d_n = gain d_y                  d_s = (d_n - mean(d_n) - n mean(d_n n)) / deviation
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "legere/backend/cpu/dropout.hpp"
#include "legere/backend/cpu/libraries.hpp"
#include "legere/backend/cpu/rows.hpp"
#include "legere/backend/cpu/shuffle.hpp"
#include "legere/core/device.hpp"

namespace legere::cpu {

/// One thread's part of the forward pass. Each of a row's two sums ends in a long chain of steps, so a few
/// rows go through each stage together. They wait in the first cache, unrounded.
template <class T>
class NormWorker {
 public:
  explicit NormWorker(const NormArguments& arguments)
      : a_(arguments), mask_(a_.dropout, a_.x.columns), sums_(at_once, round_up(a_.x.columns, lanes<T>)) {}

  void operator()(Index task) {
    const Index end = std::min(a_.x.rows, (task + 1) * rows_per_task);
    for (Index first = task * rows_per_task; first < end; first += at_once)
      normalize(first, std::min(at_once, end - first));
  }

 private:
  using Real = RealOf<T>;
  using V = Vector<T>;
  static constexpr Index at_once = 4;

  [[gnu::flatten]] void normalize(Index first, Index count) {
    const Index columns = a_.x.columns;
    const auto mean_of = [columns](const auto& term) {
      return sum_along<T>(columns, term) / static_cast<Real>(columns);
    };
    std::array<Real, at_once> means{};
    std::array<Real, at_once> scales{};
    for (Index i = 0; i < count; ++i) {
      const T* residual = a_.residual ? a_.residual.row<T>(first + i) : nullptr;
      means[i] = mean_of(
          [=, x = a_.x.row<T>(first + i), factors = mask_.factors(first + i), s = sums_[i]](Lanes at) {
            const V branch = at.of(x) * at.of(factors);
            const V sum = residual != nullptr ? branch + at.of(residual) : branch;
            at.put(s, sum);
            return sum;
          });
    }
    for (Index i = 0; i < count; ++i) {
      const Real variance = mean_of([s = sums_[i], mean = V(means[i])](Lanes at) {
        const V centred = at.within(at.of(s) - mean);
        return centred * centred;
      });
      scales[i] = 1 / std::sqrt(variance + static_cast<Real>(a_.epsilon));
    }
    const Real* gain = a_.gain.row<Real>(0);
    const Real* shift = a_.shift.row<Real>(0);
    for (Index i = 0; i < count; ++i) {
      T* kept = a_.statistics ? a_.x.row<T>(first + i) : nullptr;
      for_lanes<T>(columns, [=, s = sums_[i], y = a_.y.row<T>(first + i), mean = V(means[i]),
                             scale = V(scales[i])](Lanes at) {
        if (kept != nullptr) at.put(kept, at.of(s));
        at.put(y, (at.of(s) - mean) * scale * at.of(gain) + at.of(shift));
      });
      if (kept == nullptr) continue;
      a_.statistics.row<Real>(first + i)[0] = means[i];
      a_.statistics.row<Real>(first + i)[1] = scales[i];
    }
  }

  NormArguments a_;
  RowMask<Real> mask_;
  Scratch<Real> sums_;
};

template <class T>
void norm(int threads, const NormArguments& a) {
  require_shape("norm", a.y, a.x.rows, a.x.columns);
  require_shape("norm", a.gain, 1, a.x.columns);
  run_workers(threads, divide_up(a.x.rows, rows_per_task), [&] { return NormWorker<T>(a); });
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
