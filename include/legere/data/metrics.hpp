// Accuracy, exact match and F1 in percent, as the official scorers give them, with 95 % intervals.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <iterator>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "legere/core/error.hpp"
#include "legere/data/answer_words.hpp"
#include "legere/data/examples.hpp"
#include "legere/data/strings.hpp"

namespace legere {

struct Interval {
  double low = 0;
  double high = 0;
};

/// One metric under its name. Of a task's measures, the last is the one that models are chosen by.
struct Measure {
  std::string name{};
  double value = 0;
  Interval interval{};
  std::vector<double> each{};
};

struct ClozeMetrics {
  std::size_t count = 0;
  double accuracy = 0;
  Interval accuracy_interval{};
  std::vector<double> accuracy_each{};  ///< For each example, from 0 to 1.

  std::vector<Measure> measures() const { return {{"accuracy", accuracy, accuracy_interval, accuracy_each}}; }
};

struct SpanMetrics {
  std::size_t count = 0;
  double exact = 0;
  double f1 = 0;
  Interval exact_interval{};
  Interval f1_interval{};
  std::size_t unanswerable = 0;      ///< Examples whose label is "no answer".
  std::vector<double> exact_each{};  ///< For each example, from 0 to 1.
  std::vector<double> f1_each{};
  std::optional<double> calibration_error{};  ///< From 0 to 1, where the answers came with confidences.

  std::vector<Measure> measures() const {
    return {{"exact", exact, exact_interval, exact_each}, {"f1", f1, f1_interval, f1_each}};
  }
};

namespace detail {

inline double mean_percent(std::span<const double> scores) {
  return 100 * std::accumulate(scores.begin(), scores.end(), 0.0) / static_cast<double>(scores.size());
}

/// Agresti and Coull's interval (1998), for any scores in [0, 1]: the normal interval of the mean once
/// z^2 / 2 zeros and as many ones are added. It keeps its width on small samples and perfect scores.
inline Interval interval_percent(std::span<const double> scores) {
  constexpr double z = 1.959963984540054;
  const double count = static_cast<double>(scores.size()) + (z * z);
  const double mean = std::accumulate(scores.begin(), scores.end(), z * z / 2) / count;
  const double mean_square =
      std::inner_product(scores.begin(), scores.end(), scores.begin(), z * z / 2) / count;
  const double margin = z * std::sqrt((mean_square - (mean * mean)) / count);
  return {100 * std::max(0.0, mean - margin), 100 * std::min(1.0, mean + margin)};
}

template <class Example, class Label>
void require_field(std::span<const Example> examples, Label Example::* label, std::string_view field) {
  require(!examples.empty(), "there are no examples");
  const auto unlabelled = [&](const Example& example) { return !(example.*label).has_value(); };
  const auto first = std::ranges::find_if(examples, unlabelled);
  if (first == examples.end()) return;
  fail(std::ranges::count_if(examples, unlabelled), " of ", examples.size(), " examples have no \"", field,
       "\"; the first is ", in_quotes(first->id));
}

/// 2c / (|a| + |b|), where c words are common to both, counted with repeats.
inline double word_f1(std::vector<std::string> a, std::vector<std::string> b) {
  std::ranges::sort(a);
  std::ranges::sort(b);
  std::vector<std::string> common;
  std::ranges::set_intersection(a, b, std::back_inserter(common));
  return common.empty() ? 0
                        : 2 * static_cast<double>(common.size()) / static_cast<double>(a.size() + b.size());
}

inline std::size_t count_unanswerable(std::span<const SpanExample> examples) {
  return static_cast<std::size_t>(std::ranges::count_if(
      examples, [](const SpanExample& example) { return example.answers && example.answers->empty(); }));
}

/// The scorers of SQuAD 1.1 and 2.0 differ only over answers that have no words left to compare.
inline SpanMetrics score_answers(std::span<const SpanExample> examples, std::span<const std::string> answers,
                                 bool version_2) {
  std::vector<double> exact(examples.size());
  std::vector<double> f1(examples.size());
  for (std::size_t i = 0; i < examples.size(); ++i) {
    const std::vector<std::string> predicted = squad::answer_words(answers[i]);
    bool has_gold = false;
    for (const GoldAnswer& answer : examples[i].answers.value()) {
      const std::vector<std::string> gold = squad::answer_words(answer.text);
      if (version_2 && gold.empty()) continue;
      has_gold = true;
      if (predicted == gold) exact[i] = 1;
      f1[i] = std::max(f1[i], word_f1(predicted, gold));
    }
    if (!has_gold && predicted.empty()) exact[i] = f1[i] = 1;
  }
  return {examples.size(),
          mean_percent(exact),
          mean_percent(f1),
          interval_percent(exact),
          interval_percent(f1),
          count_unanswerable(examples),
          exact,
          f1};
}

}  // namespace detail

/// The expected calibration error: the gap between mean confidence and the share that is `right`, averaged
/// over ten bins of equal width, each weighed by its number of answers.
inline double calibration_error(std::span<const double> confidences, std::span<const double> right) {
  require(confidences.size() == right.size(), confidences.size(), " confidences for ", right.size(),
          " answers");
  std::array<double, 10> gaps{};
  for (std::size_t i = 0; i < right.size(); ++i)
    gaps.at(static_cast<std::size_t>(std::clamp(confidences[i] * 10, 0.0, 9.0))) += confidences[i] - right[i];
  double error = 0;
  for (const double gap : gaps) error += std::abs(gap) / right.size();
  return error;
}

/// Throws unless there are examples and all have labels. Lets a caller refuse before a long prediction.
inline void require_labels(std::span<const ClozeExample> examples) {
  detail::require_field(examples, &ClozeExample::label, "label");
}

inline void require_labels(std::span<const SpanExample> examples) {
  detail::require_field(examples, &SpanExample::answers, "answers");
}

/// `choices[i]` is the option chosen for `examples[i]`, from 0.
inline ClozeMetrics score(std::span<const ClozeExample> examples, std::span<const std::size_t> choices) {
  require_labels(examples);
  require(choices.size() == examples.size(), choices.size(), " choices for ", examples.size(), " examples");
  std::vector<double> right(examples.size());
  for (std::size_t i = 0; i < examples.size(); ++i) {
    if (choices[i] >= examples[i].options.size()) {
      fail("example ", detail::in_quotes(examples[i].id), ": the choice is ", choices[i], " but the ",
           examples[i].options.size(), " options count from 0");
    }
    right[i] = examples[i].label == choices[i] ? 1 : 0;
  }
  return {examples.size(), detail::mean_percent(right), detail::interval_percent(right), right};
}

/// `answers[i]` answers `examples[i]`; "" is no answer. The rules are those of SQuAD 2.0 if any example is
/// unanswerable, and otherwise those of SQuAD 1.1.
inline SpanMetrics score(std::span<const SpanExample> examples, std::span<const std::string> answers) {
  require_labels(examples);
  require(answers.size() == examples.size(), answers.size(), " answers for ", examples.size(), " examples");
  return detail::score_answers(examples, answers, detail::count_unanswerable(examples) > 0);
}

}  // namespace legere
