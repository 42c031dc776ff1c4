// Finding the span that answers a question or a dialogue (Bachina et al. 2021, section 5).
//
//     (start_i, end_i) = W H_i + b   for every token i;     a span from s to e scores start_s + end_e
#pragma once

#include "legere/heads/head.hpp"

namespace legere {

/// The fields are those of SpanSettings.
struct Span {
  std::optional<int> max_answer_length{};
  std::optional<bool> no_answer{};
  std::optional<bool> whole_words{};
  std::optional<Boundaries> boundaries{};

  static constexpr std::string_view name = "span";
  static constexpr Decision decision = Decision::multi_class;

  SpanSettings settings() const { return {max_answer_length, no_answer, whole_words, boundaries}; }

  static nn::Chain network(nn::ParameterTable& table, const nn::Architecture& a) {
    nn::Chain layers;
    if (a.span_dropout) layers.add(nn::Dropout{*a.span_dropout});
    layers.add(nn::Linear(table, {"qa_outputs"}, a.shape.hidden, 2).as_logits());
    return layers;
  }

  static std::string transformers_class(const nn::Architecture& /*unused*/) { return "ForQuestionAnswering"; }
};

}  // namespace legere
