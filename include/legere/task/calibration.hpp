// From a question's raw span scores to confidences, and to the decision to abstain.
//
//     confidence = ceiling * softmax(scores / temperature)
//
// The softmax is over the 20 best spans and "no answer", whose score is first lowered by a constant. Both
// steps keep the order of the candidates, and their confidences never sum to more than 1.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "legere/checkpoint/config.hpp"
#include "legere/task/softmax.hpp"
#include "legere/task/span.hpp"

namespace legere {

struct Calibration {
  static constexpr std::size_t rivals = 20;

  double temperature = 1;
  double ceiling = 1;    ///< The chance that any of the candidates is right.
  double threshold = 0;  ///< By how much "no answer" must outscore the best span.
  double discount = 0;   ///< In its place where the model may not abstain, and "no answer" only casts doubt.

  friend bool operator==(const Calibration&, const Calibration&) = default;

  static Calibration read(const Config& saved) {
    const Calibration read{saved.get("temperature", 1.0), saved.get("confidence_ceiling", 1.0),
                           saved.get("no_answer_threshold", 0.0), saved.get("no_answer_discount", 0.0)};
    require(read.temperature > 0 && read.ceiling > 0 && read.ceiling <= 1, saved.source(),
            ": temperature must be above 0, and confidence_ceiling above 0 and at most 1");
    return read;
  }

  Json to_save() const {
    if (*this == Calibration{}) return Json::object();
    return {{"temperature", temperature},
            {"confidence_ceiling", ceiling},
            {"no_answer_threshold", threshold},
            {"no_answer_discount", discount}};
  }

  double lowered_no_answer(const Answer& raw, bool may_abstain) const {
    return raw.no_answer_score - (may_abstain ? threshold : discount);
  }

  /// ln of the softmax's denominator. "No answer" always takes part, so that a lone span is not certain for
  /// being alone.
  double log_total(const Answer& raw, bool may_abstain) const {
    std::vector<double> scores{lowered_no_answer(raw, may_abstain) / temperature};
    for (std::size_t i = 0; i < std::min(rivals, raw.spans.size()); ++i)
      scores.push_back(raw.spans[i].score / temperature);
    return log_sum_exp(scores);
  }

  bool abstains(const Answer& raw, bool may_abstain) const {
    return raw.spans.empty() || (may_abstain && raw.no_answer_score - threshold > raw.spans.front().score);
  }

  /// The score that `apply` would give its answer.
  double winning_score(const Answer& raw, bool may_abstain) const {
    return abstains(raw, may_abstain) ? lowered_no_answer(raw, may_abstain) : raw.spans.front().score;
  }

  double confidence(double score, double total) const {
    return ceiling * std::exp(score / temperature - total);
  }

  /// Chooses the answer, and sets every confidence. `answer` lists at least the 20 best spans that there are.
  void apply(Answer& answer, bool may_abstain) const {
    const double total = log_total(answer, may_abstain);
    for (Candidate& span : answer.spans) span.confidence = confidence(span.score, total);
    const Candidate none{.score = answer.no_answer_score,
                         .confidence = confidence(lowered_no_answer(answer, may_abstain), total)};
    answer.no_answer_confidence = may_abstain || answer.spans.empty() ? none.confidence : 0;
    static_cast<Candidate&>(answer) = abstains(answer, may_abstain) ? none : answer.spans.front();
  }
};

}  // namespace legere
