// What the span task is set to do, and what it answers.
#pragma once

#include <array>
#include <cstdint>
#include <iterator>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "legere/core/utf8.hpp"

namespace legere {

/// The pieces of a passage that an answer is made of.
enum class Boundaries : std::uint8_t {
  given,  ///< The example's own `boundaries`, where it has any.
  sentences,
  none,
};
inline constexpr std::array boundaries_names{"given", "sentences", "none"};

/// What is left unset comes from the saved model, or else from the default.
struct SpanSettings {
  std::optional<int> max_answer_length{};  ///< In tokens. 64, and training raises it to fit its data.
  std::optional<bool> no_answer{};         ///< May abstain. Off, until trained on unanswerable questions.
  std::optional<bool> whole_words{};       ///< Answers never start or end inside a word. On.
  std::optional<Boundaries> boundaries{};  ///< In decoding and in training. Those given.
};

struct SpanPlace {
  std::size_t document = 0;
  TextRange bytes{};

  friend auto operator<=>(const SpanPlace&, const SpanPlace&) = default;
};

/// One piece of a passage, or "no answer", which has an empty text.
struct Candidate {
  std::string text{};
  std::size_t start = 0;     ///< In code points of the caller's untouched passage.
  std::size_t end = 0;       ///< Exclusive.
  TextRange bytes{};         ///< The same place in bytes.
  double score = 0;          ///< Start logit + end logit. It compares across windows and passages.
  double confidence = 0;     ///< See Calibration. If that was fitted, the chance of an exact match.
  std::size_t document = 0;  ///< 0 is the example's `context`, and 1 the first of its `other_documents`.

  bool found() const { return !text.empty(); }
  SpanPlace place() const { return {document, bytes}; }
};

/// The answer to a span question.
struct Answer : Candidate {
  /// The `top_k` best spans, best first. They are spans even where the answer is "no answer".
  std::vector<Candidate> spans{};
  bool question_cut = false;
  std::string error{};  ///< Under `keep_going`, why there is no answer.
  double no_answer_score = 0;
  double no_answer_confidence = 0;  ///< 0 where the model may not abstain.
};

/// Of spans that come best first, keeps those that overlap none that is kept.
inline void drop_overlapping(std::vector<Candidate>& spans) {
  std::set<SpanPlace> kept;
  std::erase_if(spans, [&](const Candidate& span) {
    const auto overlaps = [&](const SpanPlace& other) {
      return other.document == span.document && other.bytes.begin < span.bytes.end &&
             span.bytes.begin < other.bytes.end;
    };
    const auto next = kept.lower_bound(span.place());
    if ((next != kept.end() && overlaps(*next)) || (next != kept.begin() && overlaps(*std::prev(next))))
      return true;
    kept.insert(next, span.place());
    return false;
  });
}

}  // namespace legere
