// Adam (Kingma and Ba 2015) with decoupled weight decay (Loshchilov and Hutter 2019), as PyTorch's AdamW.
//
//     θ = θ - η λ θ - η m̂ / (sqrt(v̂) + ε),      m̂ = m / (1 - β1^t),  v̂ = v / (1 - β2^t)
#pragma once

#include <cmath>

#include "legere/optimizers/optimizer.hpp"

namespace legere {

struct Adam {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;

  static constexpr std::string_view name = "adam";

  Json record() const { return record_adam_family(*this); }

  AdamCoefficients coefficients(const Update& update) const {
    AdamCoefficients c = bias_corrected(*this, update);
    c.epsilon *= std::sqrt(1 - std::pow(beta2, static_cast<double>(update.step)));  // It is added to sqrt(v̂).
    return c;
  }
};

}  // namespace legere
