// What cloze heads are given and give back.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "legere/data/examples.hpp"
#include "legere/task/sequence.hpp"

namespace legere {

/// A question's tokens, and those among them that stand in its blank.
struct FilledQuestion {
  TokenIds ids{};
  TokenRange blank{};
  bool cut = false;
};

/// Puts the option in the text before tokenizing, so that its pieces are those it has in that sentence
/// (with a leading space, under byte-level BPE). A question above `limit` tokens keeps those around the
/// blank.
inline FilledQuestion fill_blank(const Tokenizer& tokenizer, std::string_view question,
                                 std::string_view option, std::size_t limit) {
  const std::size_t at = find_blank(question);
  const Encoding encoding = tokenizer.encode(std::string(question).replace(at, placeholder.size(), option));

  TokenRange blank;
  for (std::size_t i = 0; i < encoding.ids.size(); ++i) {
    const TextRange token = encoding.offsets[i];
    if (std::max(token.begin, at) >= std::min(token.end, at + option.size())) continue;
    blank = {blank.size() == 0 ? i : blank.begin, i + 1};
  }
  require(blank.size() > 0 && !trim(option).empty(), "an option is blank");
  require(blank.size() <= limit, "an option has ", blank.size(), " tokens, and the whole question may have ",
          limit);

  const std::size_t length = std::min(encoding.ids.size(), limit);
  const std::size_t first = std::min(blank.begin - std::min(blank.begin, (length - blank.size()) / 2),
                                     encoding.ids.size() - length);
  const auto kept = slice(encoding.ids, {first, first + length});
  return {{kept.begin(), kept.end()}, {blank.begin - first, blank.end - first}, length < encoding.ids.size()};
}

/// The question as a head shows it to the encoder. Options with equal probes share their passes.
struct Probe {
  TokenIds ids{};
  /// The tokens of `ids` whose hidden states the head reads. If empty, it reads the sequence's first token.
  TokenRange read{};

  friend auto operator<=>(const Probe&, const Probe&) = default;
};

/// A head's output for one option in one window.
struct OptionOutput {
  Logits logits{};
  std::span<const std::int32_t> pieces{};  ///< The option's tokens.
  bool gold = false;                       ///< In training.
};

/// Each option's score in one window of the passage, or in all of them where they are fused.
struct WindowScores {
  TextRange bytes{};
  std::vector<double> scores{};
};

/// The answer to a cloze question.
struct Choice {
  std::size_t index = 0;  ///< Of the best option; the first, among equals.
  std::string option{};
  std::vector<double> logits{};         ///< For each option, as the head gave it.
  std::vector<double> scores{};         ///< The same, with higher always better.
  std::vector<double> probabilities{};  ///< The softmax of the scores.
  bool question_cut = false;
  std::string head{};                   ///< Its name, by which an ensemble knows whose logits it may average.
  std::string error{};                  ///< Under `keep_going`, why there is no choice.
  std::vector<WindowScores> windows{};  ///< Only under `window_scores`.

  static Choice from_logits(std::span<const std::string> options, std::vector<double> logits,
                            bool higher_is_better) {
    Choice choice{.logits = std::move(logits)};
    for (const double logit : choice.logits) choice.scores.push_back(higher_is_better ? logit : -logit);
    choice.probabilities = softmax(choice.scores);
    choice.index = std::ranges::max_element(choice.scores) - choice.scores.begin();
    choice.option = options[choice.index];
    return choice;
  }
};

}  // namespace legere
