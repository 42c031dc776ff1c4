// RecAdam (Chen et al. 2020), as Wang et al. 2021 use it in section 3.3: Adam, with a pull back towards the
// pretrained values θ* that fades as the weight λ(t) of the new task rises from 0 to 1.
//
//     θ = θ - λ(t) s m / (sqrt(v) + ε),      s = η sqrt(1 - β2^t) / (1 - β1^t)
//     θ = θ - η (1 - λ(t)) γ (θ - θ*)
//     θ = θ - η weight_decay θ
//
// A new tensor has nothing to recall, so its λ is 1.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "legere/optimizers/optimizer.hpp"

namespace legere {

struct RecAdam {
  ///     sigmoid: λ = 1 / (1 + exp(-k (t - t0)))      linear: λ = min(1, t / t0)      constant: λ = 1
  enum class Annealing : std::uint8_t { sigmoid, linear, constant };
  static constexpr std::array annealing_names{"sigmoid", "linear", "constant"};

  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;
  double gamma = 5000;
  Annealing annealing = Annealing::sigmoid;
  /// A run much shorter than t0 would learn almost nothing, so by default t0 is a fifth of the steps and k is
  /// 5 / t0: the proportions of the paper's 500 and 0.01.
  std::optional<double> t0{};
  std::optional<double> k{};

  static constexpr std::string_view name = "recadam";
  static constexpr bool anchored = true;

  Json record() const {
    Json settings = record_adam_family(*this);
    settings.update({{"gamma", gamma},
                     {"annealing", json_of(annealing_names, annealing)},
                     {"t0", json_of(t0)},
                     {"k", json_of(k)}});
    return settings;
  }

  double task_weight(const Update& update) const {
    if (!update.pretrained || annealing == Annealing::constant) return 1;
    const auto t = static_cast<double>(update.step);
    const double middle = t0.value_or(static_cast<double>(update.total_steps) / 5);
    if (annealing == Annealing::linear) return std::min(1.0, t / middle);
    return 1 / (1 + std::exp(-k.value_or(5 / middle) * (t - middle)));
  }

  AdamCoefficients coefficients(const Update& update) const {
    require(gamma >= 0 && t0.value_or(1) > 0 && k.value_or(0) >= 0,
            "RecAdam needs a positive t0, and a gamma and a k that are not negative");
    // The pull multiplies θ - θ* by 1 - η (1 - λ) γ.
    require(annealing == Annealing::constant || update.peak_learning_rate * gamma < 2,
            "RecAdam diverges unless learning rate x gamma is below 2, and it is ", update.peak_learning_rate,
            " x ", gamma);
    AdamCoefficients c = bias_corrected(*this, update);
    const double weight = task_weight(update);
    const double pull = update.learning_rate * (1 - weight) * gamma;
    // Each of the three lines acts on what the one before it left.
    c.step *= weight * (1 - pull) * (1 - c.decay);
    c.pull = pull * (1 - c.decay);
    return c;
  }
};

}  // namespace legere
