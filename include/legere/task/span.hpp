// What the span task is set to do, and what it answers.
#pragma once

#include <iterator>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "legere/core/utf8.hpp"

namespace legere {

/// What is left unset comes from the saved model, or else from the default.
struct SpanSettings {
  std::optional<int> max_answer_length{};  ///< In tokens. 64, and training raises it to fit its data.
  std::optional<bool> no_answer{};         ///< May abstain. Off, until trained on unanswerable questions.
  std::optional<bool> whole_words{};       ///< Answers never start or end inside a word. On.
};

/// One piece of a passage, or "no answer", which has an empty text.
struct Candidate {
  std::string text{};
  std::size_t start = 0;  ///< In code points of the caller's untouched passage.
  std::size_t end = 0;    ///< Exclusive.
  TextRange bytes{};      ///< The same place in bytes.
  double score = 0;       ///< Start logit + end logit. It compares across windows and passages.
  double confidence = 0;  ///< Its share of a softmax over the 20 best spans and "no answer".

  bool found() const { return !text.empty(); }
};

/// The answer to a span question.
struct Answer : Candidate {
  /// The `top_k` best spans, best first. They are spans even where the answer is "no answer".
  std::vector<Candidate> spans{};
  bool question_cut = false;
  std::string error{};  ///< Under `keep_going`, why there is no answer.
};

/// Admits pieces of a text, best first, unless they overlap one that it has admitted.
class DisjointRanges {
 public:
  bool admit(TextRange range) {
    const auto next = admitted_.lower_bound(range);
    if (next != admitted_.end() && next->begin < range.end) return false;
    if (next != admitted_.begin() && std::prev(next)->end > range.begin) return false;
    admitted_.insert(next, range);
    return true;
  }

 private:
  std::set<TextRange> admitted_;
};

}  // namespace legere
