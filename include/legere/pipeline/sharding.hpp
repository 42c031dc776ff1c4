// Prediction over several ranks: each takes a share of the examples, and all get every result.
#pragma once

#include <span>
#include <vector>

#include "legere/pipeline/reading.hpp"

namespace legere {

// Results travel between ranks whole, as JSON.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TextRange, begin, end)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Candidate, text, start, end, bytes, score, confidence, document)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Answer, text, start, end, bytes, score, confidence, document, spans,
                                   question_cut, no_answer_score, no_answer_confidence)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(WindowScores, bytes, scores)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Choice, index, option, logits, scores, probabilities, question_cut, head,
                                   windows)

template <class TaskType>
auto predict_in_shares(const TaskType& task, const Network& network,
                       std::span<const typename TaskType::Example> examples, const PredictOptions& options) {
  if (options.ranks.count() == 1) return task.predict(network, examples, options);
  const auto own = options.ranks.share(examples, [](const auto& example) { return 1 + text_size(example); });
  std::vector<typename TaskType::Result> results;
  for (const Json& share :
       options.ranks.together([&] { return Json(task.predict(network, own, options)); })) {
    for (const Json& result : share) result.get_to(results.emplace_back());
  }
  return results;
}

}  // namespace legere
