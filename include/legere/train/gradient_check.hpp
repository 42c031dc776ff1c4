// Looking at gradients, and checking them against finite differences: the test for a new head or loss.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "legere/train/learner.hpp"

namespace legere {

struct Gradients {
  double loss = 0;                                       ///< The mean over all samples.
  std::map<std::string, std::vector<double>> by_name{};  ///< Under the checkpoint's names, row-major.
};

/// The worst disagreement that was found, relative to the gradient's size.
struct GradientCheck {
  double error = 0;
  std::string tensor{};
};

namespace detail {

inline double whole_loss(Learner& learner, const TrainingSet& set, const std::optional<nn::Noise>& noise) {
  const double weight = 1.0 / set.size();
  return weight * learner.accumulate(set, set.all_numbers(), weight, noise).sum();
}

/// The elements of one of a parameter's named parts.
inline Tensor part_of(Tensor whole, const nn::Parameter& parameter, std::size_t part) {
  return whole.reshaped(1, whole.size())
      .column_range(static_cast<Index>(part) * parameter.part_size(), parameter.part_size());
}

}  // namespace detail

inline Gradients compute_gradients(Learner& learner, const TrainingSet& set,
                                   const std::optional<nn::Noise>& noise) {
  learner.device().zero(learner.parameters().gradients());
  Gradients result{.loss = detail::whole_loss(learner, set, noise)};
  for (nn::ParameterId id = 0; id < learner.table().size(); ++id) {
    const nn::Parameter& parameter = learner.table()[id];
    for (std::size_t part = 0; part < parameter.names.size(); ++part) {
      const Tensor gradient = detail::part_of(learner.parameters().views()[id].gradient, parameter, part);
      result.by_name[parameter.names[part]] = learner.device().downloaded(gradient);
    }
  }
  return result;
}

/// Moves each tensor along a random direction d, with dropout on, and compares  gradient · d  with
/// (L(θ + h d) - L(θ - h d)) / 2h.  In fp64 a right gradient agrees to about 1e-6.
inline GradientCheck check_gradients(Learner& learner, const TrainingSet& set, RandomKey key) {
  const Device& device = learner.device();
  require(device.info().activation_type == DType::fp64, "checking gradients needs the backend Cpu<Fp64>");
  constexpr double h = 1e-6;
  constexpr double smallest_scale = 1e-3;  // Below it, the rounding of the two losses would show.
  const nn::Noise noise{key[0]};
  const Gradients gradients = compute_gradients(learner, set, noise);

  GradientCheck worst;
  for (nn::ParameterId id = 0; id < learner.table().size(); ++id) {
    const nn::Parameter& parameter = learner.table()[id];
    for (std::size_t part = 0; part < parameter.names.size(); ++part) {
      const Tensor value = detail::part_of(learner.parameters().views()[id].value, parameter, part);
      const std::vector<double> start = device.downloaded(value);
      std::vector<double> direction(start.size());
      for (std::size_t i = 0; i < start.size(); ++i) direction[i] = key[1][id][part][i].normal();

      const auto loss_at = [&](double distance) {
        std::vector<double> moved = start;
        for (std::size_t i = 0; i < moved.size(); ++i) moved[i] += distance * direction[i];
        device.upload(host_tensor(moved), value);
        const double loss = detail::whole_loss(learner, set, noise);
        device.upload(host_tensor(start), value);
        return loss;
      };
      const double measured = (loss_at(h) - loss_at(-h)) / (2 * h);
      const std::vector<double>& gradient = gradients.by_name.at(parameter.names[part]);
      const double claimed = std::inner_product(gradient.begin(), gradient.end(), direction.begin(), 0.0);
      const double error =
          std::abs(measured - claimed) / std::max({std::abs(measured), std::abs(claimed), smallest_scale});
      if (!(error <= worst.error)) worst = {error, parameter.names[part]};
    }
  }
  return worst;
}

}  // namespace legere
