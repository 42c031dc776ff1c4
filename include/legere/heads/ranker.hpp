// Ranking the options, as in multiple choice (the baseline "ELECTRA Rank" of Wang et al. 2021, section 3.1).
// Each option is written into the blank, and a new linear layer scores the sequence's first token.
//
//     logit_o = w · H_0([question with option o; passage]) + b          L = -ln softmax(logits)[gold]
#pragma once

#include <algorithm>
#include <vector>

#include "legere/heads/head.hpp"

namespace legere {

struct Ranker {
  static constexpr std::string_view name = "ranker";
  static constexpr Decision decision = Decision::multi_class;
  static constexpr bool higher_is_better = true;

  /// Not "classifier": transformers' multiple-choice head of that name has a further layer below it.
  static nn::Chain network(nn::ParameterTable& table, const nn::Architecture& a) {
    return nn::Chain().add(nn::Linear(table, {"ranker"}, a.shape.hidden, 1).as_logits());
  }

  static std::string transformers_class(const nn::Architecture& /*unused*/) { return "Model"; }

  static Probe probe(const FilledQuestion& question, const Tokenizer& /*unused*/) { return {question.ids}; }

  static double logit(const OptionOutput& output) { return output.logits.values[0]; }

  static std::vector<OptionGroup> samples(std::size_t count, std::size_t /*gold*/) {
    return {all_options(count)};
  }

  static double loss(std::span<const OptionOutput> group, const LossFunction& judge) {
    std::vector<double> logits(group.size());
    std::ranges::transform(group, logits.begin(), logit);
    std::vector<double> gradient(group.size());
    const double value = judge(logits, gold_among(group), gradient);
    for (std::size_t i = 0; i < group.size(); ++i) group[i].logits.gradient_at(0, 0) += gradient[i];
    return value;
  }
};

}  // namespace legere
