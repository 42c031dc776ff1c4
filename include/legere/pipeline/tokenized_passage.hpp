// A passage's tokens, and the text that a span of them stands for.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "legere/data/examples.hpp"
#include "legere/task/sequence.hpp"
#include "legere/task/span.hpp"
#include "legere/text/sentences.hpp"
#include "legere/text/words.hpp"

namespace legere {

/// Where answers may start and end. Boundaries, where there are any, decide alone.
struct AnswerEdges {
  bool whole_words = true;
  Boundaries boundaries = Boundaries::none;
};

class TokenizedPassage {
 public:
  /// Where a token lies in the text, without white space, and whether an answer may begin or end with it.
  struct Token {
    TextRange bytes{};
    bool may_start = false;
    bool may_end = false;
  };

  /// `given` are the caller's boundaries, in code points.
  TokenizedPassage(const Tokenizer& tokenizer, SharedText text, AnswerEdges edges,
                   std::span<const TextRange> given = {})
      : text_(std::move(text)), given_(given.begin(), given.end()) {
    const bool whole_words = edges.whole_words;
    Encoding encoding = tokenizer.encode(text_);
    ids_ = std::move(encoding.ids);
    const std::vector<TextRange>& offsets = encoding.offsets;
    tokens_.reserve(offsets.size());
    for (std::size_t i = 0; i < offsets.size(); ++i) {
      TextRange bytes = trim(text_, offsets[i]);
      const bool visible = bytes.size() > 0;
      // Characters that the tokenizer deleted, such as an accent, belong to the word that they touch.
      const std::size_t earliest = i > 0 ? offsets[i - 1].end : 0;
      const std::size_t latest = i + 1 < offsets.size() ? offsets[i + 1].begin : text_.size();
      while (visible && bytes.begin > earliest && !is_word_boundary(text_, bytes.begin)) --bytes.begin;
      while (visible && bytes.end < latest && !is_word_boundary(text_, bytes.end)) ++bytes.end;
      tokens_.push_back({bytes, visible && (!whole_words || is_word_boundary(text_, bytes.begin)),
                         visible && (!whole_words || is_word_boundary(text_, bytes.end))});
    }
    if (edges.boundaries == Boundaries::sentences) bound_by(split_sentences(text_));
    if (given.empty()) return;
    require_within(text_, given);
    bound_by(to_bytes(text_, given));
  }

  const SharedText& text() const { return text_; }
  const TokenIds& ids() const { return ids_; }
  const std::vector<Token>& tokens() const { return tokens_; }
  const std::vector<TextRange>& given_boundaries() const { return given_; }
  bool is_bounded() const { return bounded_; }

  /// The tokens that an answer's bytes touch, if any. Where several tokens share the first or last character,
  /// the innermost is taken, as transformers' examples do.
  std::optional<TokenRange> tokens_of(TextRange answer) const {
    answer = trim(text_, answer);
    const auto position = [&](const auto& before) {
      return static_cast<std::size_t>(std::ranges::partition_point(tokens_, before) - tokens_.begin());
    };
    std::size_t first = position([&](const Token& token) { return token.bytes.end <= answer.begin; });
    std::size_t end = position([&](const Token& token) { return token.bytes.begin < answer.end; });
    if (first >= end) return std::nullopt;
    while (first + 1 < end && tokens_[first + 1].bytes.begin <= answer.begin) ++first;
    while (first + 1 < end && tokens_[end - 2].bytes.end >= answer.end) --end;
    return TokenRange{first, end};
  }

  /// The tokens of `window` whose logits count for an answer that starts (side 0) or ends (side 1) at
  /// `token`. Under boundaries they are its whole piece, so a model that points anywhere into a piece chooses
  /// it.
  TokenRange speaking_for(std::size_t token, std::size_t side, TokenRange window) const {
    TokenRange piece{token, token + 1};
    const auto joined = [&](std::size_t next) {
      return bounded_ && !tokens_[next - 1].may_end && !tokens_[next].may_start;
    };
    while (side == 0 && piece.end < window.end && joined(piece.end)) ++piece.end;
    while (side == 1 && piece.begin > window.begin && joined(piece.begin)) --piece.begin;
    return piece;
  }

  /// The least range around `range` that keeps to the boundaries, if there is one.
  std::optional<TokenRange> widened(TokenRange range) const {
    if (!bounded_) return range;
    while (range.begin > 0 && !tokens_[range.begin].may_start) --range.begin;
    while (range.end < tokens_.size() && !tokens_[range.end - 1].may_end) ++range.end;
    return tokens_[range.begin].may_start && tokens_[range.end - 1].may_end ? std::optional(range)
                                                                            : std::nullopt;
  }

 private:
  /// A boundary inside a token moves out to the token's edge.
  void bound_by(std::span<const TextRange> pieces) {
    bounded_ = true;
    for (Token& token : tokens_) token.may_start = token.may_end = false;
    for (const TextRange piece : pieces) {
      const TextRange visible = trim(text_, piece);
      const std::optional<TokenRange> range = visible.size() > 0 ? tokens_of(visible) : std::nullopt;
      if (range) tokens_[range->begin].may_start = tokens_[range->end - 1].may_end = true;
    }
  }

  SharedText text_;
  std::vector<TextRange> given_;
  bool bounded_ = false;
  TokenIds ids_;
  std::vector<Token> tokens_;
};

using TokenizedDocuments = std::vector<std::shared_ptr<const TokenizedPassage>>;

struct DocumentWindow {
  std::size_t document = 0;
  TokenRange tokens{};

  /// Of some of its tokens, in a sequence that has its first at `first_row`.
  TokenRange rows_of(TokenRange some, std::size_t first_row) const {
    return {first_row + some.begin - tokens.begin, first_row + some.end - tokens.begin};
  }
};

/// ln Σ exp over some rows' logits on one side: under a softmax, the sum of their probabilities.
inline double pooled_logit(const Logits& logits, TokenRange rows, std::size_t side) {
  if (rows.size() == 1) return logits.row(rows.begin)[side];
  std::vector<double> values(rows.size());
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = logits.row(rows.begin + i)[side];
  return log_sum_exp(values);
}

/// Start logit + end logit of a sequence's first token.
inline double no_answer_score(const Logits& logits) { return logits.row(0)[0] + logits.row(0)[1]; }

}  // namespace legere
