// The optimizer axis. An optimizer of Adam's family gives each step's coefficients to one fused update, and
// so runs at full speed on every backend. One with a formula of its own runs on the host.
#pragma once

#include <cmath>
#include <concepts>
#include <functional>
#include <span>
#include <string>

#include "legere/core/formulas.hpp"
#include "legere/core/tensor.hpp"
#include "legere/task/kinds.hpp"

namespace legere {

/// One parameter at one step.
struct Update {
  Index step = 1;  ///< From 1.
  Index total_steps = 1;
  double learning_rate = 0;  ///< After warm-up and decay.
  bool decays = true;        ///< False for biases and LayerNorm's gains.
  bool pretrained = true;    ///< False for a tensor that this run drew at random.
  double peak_learning_rate = 0;
};

/// What Adam's family shares, from the settings beta1, beta2, epsilon and weight_decay. It corrects the step
/// for the moments' start at 0, but not epsilon.
template <class Settings>
AdamCoefficients bias_corrected(const Settings& s, const Update& update) {
  require(s.beta1 >= 0 && s.beta1 < 1 && s.beta2 >= 0 && s.beta2 < 1 && s.epsilon > 0 && s.weight_decay >= 0,
          s.name, " needs betas in [0, 1), a positive epsilon and a weight decay that is not negative");
  const auto t = static_cast<double>(update.step);
  return {.beta1 = s.beta1,
          .beta2 = s.beta2,
          .epsilon = s.epsilon,
          .step = update.learning_rate * std::sqrt(1 - std::pow(s.beta2, t)) / (1 - std::pow(s.beta1, t)),
          .decay = update.decays ? update.learning_rate * s.weight_decay : 0};
}

template <class Settings>
Json record_adam_family(const Settings& s) {
  return {{"beta1", s.beta1}, {"beta2", s.beta2}, {"epsilon", s.epsilon}, {"weight_decay", s.weight_decay}};
}

/// One parameter's elements on the host, for an optimizer to change.
struct ParameterState {
  std::span<double> values{};
  std::span<const double> gradients{};  ///< After clipping.
  std::span<double> first_moments{};    ///< Both start at 0, and are saved with the run.
  std::span<double> second_moments{};
  std::span<const double> anchors{};  ///< The starting values, if the optimizer is anchored.
};

template <class T>
concept FusedOptimizer = requires(const T& optimizer, const Update& update) {
  { optimizer.coefficients(update) } -> std::same_as<AdamCoefficients>;
};

template <class T>
concept HostOptimizer = requires(const T& optimizer, const Update& update, const ParameterState& state) {
  optimizer.apply(update, state);
};

/// An optimizer that pulls towards the starting values must also have a member `anchored` that is true. That
/// costs one more copy of the weights.
template <class T>
concept Optimizer = Named<T> && (FusedOptimizer<T> || HostOptimizer<T>);

struct AnyOptimizer {
  std::string name{};
  std::function<AdamCoefficients(const Update&)> coefficients{};
  bool anchored = false;
  Json recorded = Json::object();
  std::function<void(const Update&, const ParameterState&)> apply{};  ///< In place of `coefficients`.

  template <Optimizer O>
  static AnyOptimizer of(const O& optimizer) {
    if constexpr (std::is_same_v<O, AnyOptimizer>) return optimizer;
    AnyOptimizer erased{std::string(optimizer.name)};
    if constexpr (FusedOptimizer<O>) {
      erased.coefficients = [optimizer](const Update& update) { return optimizer.coefficients(update); };
    } else {
      erased.apply = [optimizer](const Update& update, const ParameterState& state) {
        optimizer.apply(update, state);
      };
    }
    if constexpr (requires { optimizer.anchored; }) erased.anchored = optimizer.anchored;
    erased.recorded = record_of(optimizer);
    return erased;
  }
};

}  // namespace legere
