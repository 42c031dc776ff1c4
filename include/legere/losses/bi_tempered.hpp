// The bi-tempered logistic loss (Amid et al. 2019), with the settings of Wang et al. 2021, section 4.2.
// t1 < 1 bounds the loss of a wrong label, and t2 > 1 gives the softmax heavier tails.
//
//     log_t x = (x^(1-t) - 1) / (1 - t)          exp_t x = max(0, 1 + (1 - t) x)^(1 / (1-t))
//     p_i = exp_t2(a_i - c),  with c such that Σ p = 1
//     L = Σ_i y_i (log_t1 y_i - log_t1 p_i) - (y_i^(2-t1) - p_i^(2-t1)) / (2 - t1)
//     ∂L/∂a_i = δ_i - e_i Σ δ,          δ_i = (p_i - y_i) p_i^(t2-t1),          e_i = p_i^t2 / Σ p^t2
//
// At t1 = t2 = 1 it is the Kullback-Leibler divergence.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <vector>

#include "legere/losses/loss.hpp"

namespace legere {

struct BiTempered {
  double t1 = 0.9;
  double t2 = 1.5;
  /// The share of the label that the wrong classes divide. A binary label becomes 0.9 or 0.1.
  double label_smoothing = 0.1;
  /// Of the authors' search for c, who stop at 5. Unset, c is exact.
  std::optional<int> iterations{};

  static constexpr std::string_view name = "bi-tempered";

  Json record() const {
    return {
        {"t1", t1}, {"t2", t2}, {"label_smoothing", label_smoothing}, {"iterations", json_of(iterations)}};
  }

  void check() const {
    require(t1 >= 0 && t1 <= 1 && t2 > 0 && std::isfinite(t2),
            "the bi-tempered loss needs t1 from 0 to 1 and a positive t2, not ", t1, " and ", t2);
    require(t1 < 1 || t2 >= 1, "with t2 below 1 a probability can be 0, so t1 must be below 1 too");
    require(label_smoothing >= 0 && label_smoothing < 0.5,
            "label smoothing must be at least 0 and below 0.5, not ", label_smoothing);
    require(iterations.value_or(1) >= 1, "the bi-tempered loss needs at least 1 iteration");
  }

  double evaluate(std::span<const double> logits, std::size_t target, std::span<double> gradient) const {
    const auto others = static_cast<double>(logits.size() - 1);
    std::vector<double> labels(logits.size(), others > 0 ? label_smoothing / others : 0);
    labels[target] = others > 0 ? 1 - label_smoothing : 1;
    return divergence(logits, labels, gradient);
  }

  /// The loss for any distribution of labels, as it is given.
  double divergence(std::span<const double> logits, std::span<const double> labels,
                    std::span<double> gradient) const {
    check();
    const std::vector<double> log_p = log_probabilities(logits);
    double loss = 0;
    double sum_of_deltas = 0;
    double sum_of_escorts = 0;
    for (std::size_t i = 0; i < logits.size(); ++i) {
      const double y = labels[i];
      if (y > 0) loss += y * (log_t(std::log(y), t1) - log_t(log_p[i], t1)) - std::pow(y, 2 - t1) / (2 - t1);
      loss += std::exp((2 - t1) * log_p[i]) / (2 - t1);
      gradient[i] = std::isinf(log_p[i]) ? 0 : (std::exp(log_p[i]) - y) * std::exp((t2 - t1) * log_p[i]);
      sum_of_deltas += gradient[i];
      sum_of_escorts += std::exp(t2 * log_p[i]);
    }
    for (std::size_t i = 0; i < logits.size(); ++i)
      gradient[i] -= std::exp(t2 * log_p[i]) / sum_of_escorts * sum_of_deltas;
    return loss;
  }

  /// ln p. Logarithms keep the loss finite at t2 = 1, where p itself may underflow.
  std::vector<double> log_probabilities(std::span<const double> logits) const {
    const double largest = *std::ranges::max_element(logits);
    std::vector<double> z(logits.begin(), logits.end());
    for (double& value : z) value -= largest;
    const double c = !iterations || t2 == 1 ? by_newton(z) : t2 > 1 ? by_fixed_point(z) : by_bisection(z);
    for (double& value : z) value = log_of_exp_t2(value - c);
    return z;
  }

 private:
  /// log_t x, from ln x.
  static double log_t(double log_x, double t) {
    return t == 1 ? log_x : std::expm1((1 - t) * log_x) / (1 - t);
  }

  double log_of_exp_t2(double x) const {
    if (t2 == 1) return x;
    return (1 - t2) * x <= -1 ? -std::numeric_limits<double>::infinity()
                              : std::log1p((1 - t2) * x) / (1 - t2);
  }

  /// Σ exp_t2(scale z - c)^power
  double total(std::span<const double> z, double scale, double c, double power = 1) const {
    double sum = 0;
    for (const double value : z) sum += std::exp(power * log_of_exp_t2(scale * value - c));
    return sum;
  }

  /// Newton's method on  log_t2 Σp = 0, which is linear in c where the logits are equal. So it needs only
  /// a few steps over a whole vocabulary, where the authors' searches need dozens or hundreds.
  double by_newton(std::span<const double> z) const {
    double c = 0;
    for (int i = 0; i < 100; ++i) {
      const double sum = total(z, 1, c);
      const double step = log_t(std::log(sum), t2) * std::pow(sum, t2) / total(z, 1, c, t2);
      c += step;
      if (std::abs(step) <= 1e-10 * (1 + c)) break;
    }
    return c;
  }

  double by_fixed_point(std::span<const double> z) const {
    double sum = total(z, 1, 0);
    for (int i = 0; i < *iterations; ++i) sum = total(z, std::pow(sum, 1 - t2), 0);
    return -log_t(-std::log(sum), t2);
  }

  double by_bisection(std::span<const double> z) const {
    const auto in_support = std::ranges::count_if(z, [&](double value) { return value > -1 / (1 - t2); });
    double low = 0;
    double high = -log_t(-std::log(in_support), t2);
    for (int i = 0; i < *iterations; ++i) {
      const double middle = (low + high) / 2;
      (total(z, 1, middle) < 1 ? high : low) = middle;
    }
    return (low + high) / 2;
  }
};

}  // namespace legere
