// The optimizer's two passes over the flat buffers: the gradient's norm, and the update.
#pragma once

#include <numeric>
#include <vector>

#include "legere/backend/cpu/math.hpp"
#include "legere/backend/cpu/shuffle.hpp"
#include "legere/backend/cpu/threads.hpp"
#include "legere/core/device.hpp"

namespace legere::cpu {

inline constexpr Index elements_per_task = 1 << 15;

template <class Real>
double sum_of_squares(int threads, Tensor flat) {
  std::vector<double> partial(divide_up(flat.columns, elements_per_task));
  for_chunks(threads, flat.columns, elements_per_task, [&](Index first, Index count) {
    const Real* values = flat.row<Real>(0) + first;
    partial[first / elements_per_task] =
        sum_along<Real>(count, [=](Lanes at) { return at.of(values) * at.of(values); });
  });
  return std::accumulate(partial.begin(), partial.end(), 0.0);
}

template <class T>
void adam(int threads, const AdamArguments& a) {
  using Real = RealOf<T>;
  using V = Vector<T>;
  for_chunks(threads, a.values.columns, elements_per_task, [&](Index first, Index count) {
    Real* gradients = a.gradients.row<Real>(0) + first;
    Real* first_moments = a.first_moments.row<Real>(0) + first;
    Real* second_moments = a.second_moments.row<Real>(0) + first;
    Real* values = a.values.row<Real>(0) + first;
    const Real* anchors = a.anchors ? a.anchors.row<Real>(0) + first : values;
    T* rounded = a.rounded ? a.rounded.row<T>(0) + first : nullptr;
    const V scale = Math<Real>::constant(a.gradient_scale);
    const V negligible = Math<Real>::constant(1e-30);
    for_lanes<T>(count, [=, coefficients = a.coefficients](Lanes at) {
      V m = at.of(first_moments);
      V v = at.of(second_moments);
      V value = at.of(values);
      adam_update<Math<Real>>(coefficients, at.of(gradients) * scale, at.of(anchors), m, v, value);
      // The moments of a rare word decay for ever, and would end up as slow subnormal numbers.
      at.put(first_moments, xsimd::select(xsimd::abs(m) < negligible, V(0), m));
      at.put(second_moments, xsimd::select(v < negligible, V(0), v));
      at.put(values, value);
      at.put(gradients, V(0));
      if (rounded != nullptr) at.put(rounded, value);
    });
  });
}

}  // namespace legere::cpu
