// How an example meets a pipeline's limits, found without running the model.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "legere/data/labels.hpp"
#include "legere/data/metrics.hpp"
#include "legere/pipeline/tokenized_passage.hpp"

namespace legere {

struct Survey {
  std::size_t question_tokens = 0;  ///< After any cut.
  std::size_t passage_tokens = 0;
  std::size_t windows = 0;
  bool question_cut = false;
  bool passage_cut = false;  ///< Its end is in no window.
  /// What a perfect model would score, from 0 to 1; 0 if unlabelled. For cloze, both are the accuracy.
  double best_exact = 0;
  double best_f1 = 0;

  static Survey of_lengths(std::size_t question, bool question_cut, std::size_t passage,
                           std::span<const TokenRange> windows) {
    return {question, passage, windows.size(), question_cut, windows.empty() || windows.back().end < passage};
  }
};

/// The best that the decoder's legal spans can score against a gold text, among those that touch it.
class AnswerReach {
 public:
  AnswerReach(const TokenizedPassage& passage, std::span<const TokenRange> windows,
              std::size_t max_answer_length, Survey& survey)
      : passage_(&passage), windows_(windows), max_length_(max_answer_length), survey_(&survey) {}

  /// A scorer sees only text, so the answer counts wherever it stands.
  void add(const GoldAnswer& answer) {
    constexpr int most_places = 16;
    gold_ = detail::squad::answer_words(answer.text);
    const std::string_view text = passage_->text();
    if (trim(answer.text).empty()) return;
    if (answer.start && detail::fits(text, answer))
      try_place(detail::byte_after_code_points(text, *answer.start), answer);
    std::size_t from = 0;
    for (int place = 0; place < most_places && survey_->best_exact < 1; ++place) {
      const std::size_t found = detail::find_answer(text, answer.text, from);
      if (found == std::string_view::npos) break;
      try_place(found, answer);
      from = found + 1;
    }
  }

 private:
  void try_place(std::size_t byte, const GoldAnswer& answer) {
    const std::optional<TokenRange> gold = passage_->tokens_of({byte, byte + answer.text.size()});
    for (const TokenRange window : windows_) {
      if (gold && window.begin < gold->end && gold->begin < window.end) try_window(*gold, window);
    }
  }

  /// From each legal start, the last few legal ends up to the gold end. The very last may not be the best,
  /// since a scorer's word, such as "re-entry", may hold several.
  void try_window(TokenRange gold, TokenRange window) {
    constexpr int ends_tried = 4;
    const auto& tokens = passage_->tokens();
    std::size_t start = std::max(gold.begin, window.begin);
    while (start > window.begin && !tokens[start].may_start) --start;
    for (; start < std::min(gold.end, window.end) && survey_->best_exact < 1; ++start) {
      if (!tokens[start].may_start) continue;
      const std::size_t limit = std::min(window.end, start + max_length_);
      std::size_t end = std::min(gold.end, limit);
      while (end < limit && !tokens[end - 1].may_end) ++end;
      for (int tried = 0; end > start && tried < ends_tried; --end) {
        if (!tokens[end - 1].may_end) continue;
        try_span({start, end});
        ++tried;
      }
    }
  }

  void try_span(TokenRange span) {
    const std::size_t begin = passage_->tokens()[span.begin].bytes.begin;
    const std::size_t end = passage_->tokens()[span.end - 1].bytes.end;
    const std::vector<std::string> words =
        detail::squad::answer_words(passage_->text().substr(begin, end - begin));
    if (words == gold_) survey_->best_exact = 1;
    survey_->best_f1 = std::max(survey_->best_f1, detail::word_f1(words, gold_));
  }

  const TokenizedPassage* passage_;
  std::span<const TokenRange> windows_;
  std::size_t max_length_;
  Survey* survey_;
  std::vector<std::string> gold_;
};

}  // namespace legere
