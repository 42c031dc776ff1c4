// Activations along rows, forward and backward.
#pragma once

#include "legere/backend/cpu/math.hpp"
#include "legere/core/formulas.hpp"

namespace legere::cpu {

/// y = activation(x), on the calling thread. `y` may be `x`.
template <class T>
void activate_rows(Activation kind, Tensor x, Tensor y) {
  with_activation(kind, [&](auto constant) {
    for (Index row = 0; row < x.rows; ++row) {
      const T* in = x.row<T>(row);
      T* out = y.row<T>(row);
      for_lanes<T>(x.columns, [=](Lanes at) { at.put(out, activate<constant(), Math<T>>(at.of(in)).value); });
    }
  });
}

/// gradient *= activation'(x), on the calling thread.
template <class T, class Functions>
void activate_rows_backward(Activation kind, Tensor x, Tensor gradient) {
  with_activation(kind, [&](auto constant) {
    for (Index row = 0; row < x.rows; ++row) {
      const T* in = x.row<T>(row);
      T* d = gradient.row<T>(row);
      for_lanes<T>(x.columns,
                   [=](Lanes at) { at.put(d, at.of(d) * activate<constant(), Functions>(at.of(in)).slope); });
    }
  });
}

}  // namespace legere::cpu
