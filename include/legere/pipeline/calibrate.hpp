// Fitting a Calibration to a model's answers on labelled questions: first the threshold, for the best F1, and
// then the other values, so that a confidence is the chance of an exact match.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "legere/data/metrics.hpp"
#include "legere/task/calibration.hpp"

namespace legere {
namespace detail {

/// Midway between two questions' margins; among equals, the nearest to 0.
inline double best_threshold(std::span<const SpanExample> examples, std::span<const Answer> answers) {
  std::vector<std::string> texts(answers.size());
  const std::vector<double> abstaining = score(examples, texts).f1_each;
  for (std::size_t i = 0; i < answers.size(); ++i)
    texts[i] = answers[i].spans.empty() ? "" : answers[i].spans[0].text;
  const std::vector<double> answering = score(examples, texts).f1_each;

  std::vector<std::pair<double, double>> margins;  // With what answering gains.
  for (std::size_t i = 0; i < answers.size(); ++i) {
    if (answers[i].spans.empty()) continue;
    margins.emplace_back(answers[i].no_answer_score - answers[i].spans[0].score,
                         answering[i] - abstaining[i]);
  }
  if (margins.empty()) return 0;
  std::ranges::sort(margins);
  double best = std::min(0.0, margins.front().first - 1);
  double best_gain = 0;
  double gain = 0;
  for (std::size_t i = 0; i < margins.size(); ++i) {
    gain += margins[i].second;
    const double low = margins[i].first;
    const double high = i + 1 < margins.size() ? margins[i + 1].first : std::max(low + 2, 1.0);
    const double threshold = low <= 0 && 0 < high ? 0 : (low + high) / 2;
    const bool ties = std::abs(gain - best_gain) < 1e-9;
    if (low < high && (ties ? std::abs(threshold) < std::abs(best) : gain > best_gain)) {
      best = threshold;
      best_gain = gain;
    }
  }
  return best;
}

/// The ceiling of least log loss, by bisection on the loss's slope, and that loss.
inline std::pair<double, double> best_ceiling(std::span<const double> shares,
                                              std::span<const double> targets) {
  double low = 0;
  double high = 1;
  for (int round = 0; round < 20; ++round) {
    const double ceiling = (low + high) / 2;
    double slope = 0;
    for (std::size_t i = 0; i < shares.size(); ++i)
      slope += (1 - targets[i]) * shares[i] / (1 - ceiling * shares[i]) - targets[i] / ceiling;
    (slope > 0 ? high : low) = ceiling;
  }
  const double ceiling = (low + high) / 2;
  double loss = 0;
  for (std::size_t i = 0; i < shares.size(); ++i) {
    const double confidence = std::max(ceiling * shares[i], 1e-300);
    loss -= targets[i] * std::log(confidence) + (1 - targets[i]) * std::log1p(-confidence);
  }
  return {ceiling, loss};
}

}  // namespace detail

/// `answers` list their 20 best spans. The threshold stays 0 unless the model may abstain, and `examples` has
/// questions both with and without an answer.
inline Calibration fit_calibration(std::span<const SpanExample> examples, std::span<const Answer> answers,
                                   bool may_abstain) {
  Calibration best;
  const std::size_t unanswerable = detail::count_unanswerable(examples);
  if (may_abstain && unanswerable > 0 && unanswerable < examples.size())
    best.threshold = detail::best_threshold(examples, answers);

  std::vector<std::string> texts;
  texts.reserve(answers.size());
  for (const Answer& answer : answers)
    texts.push_back(best.abstains(answer, may_abstain) ? "" : answer.spans[0].text);
  // Platt's targets, just short of 0 and 1, keep a small dev set from teaching certainty.
  std::vector<double> targets = score(examples, texts).exact_each;
  const auto right = static_cast<double>(std::ranges::count(targets, 1.0));
  for (double& target : targets)
    target = target == 1 ? (right + 1) / (right + 2) : 1 / (answers.size() - right + 2);

  double least_loss = std::numeric_limits<double>::infinity();
  std::vector<double> shares(answers.size());
  // The last discount leaves "no answer" out.
  for (const double discount : may_abstain ? std::vector{0.0} : std::vector{0.0, 2.0, 4.0, 8.0, 100.0}) {
    for (int sixths = -18; sixths <= 36; ++sixths) {
      const Calibration tried{std::exp2(sixths / 6.0), 1, best.threshold, discount};
      std::ranges::transform(answers, shares.begin(), [&](const Answer& answer) {
        return tried.confidence(tried.winning_score(answer, may_abstain),
                                tried.log_total(answer, may_abstain));
      });
      if (const auto [ceiling, loss] = detail::best_ceiling(shares, targets); loss < least_loss) {
        least_loss = loss;
        best = {tried.temperature, ceiling, tried.threshold, discount};
      }
    }
  }
  return best;
}

}  // namespace legere
