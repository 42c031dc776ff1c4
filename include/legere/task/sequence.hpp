// One input of the encoder, and the head's output for it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <vector>

#include "legere/core/random.hpp"
#include "legere/task/softmax.hpp"
#include "legere/text/tokenizer.hpp"

namespace legere {

using TokenIds = std::vector<std::int32_t>;

/// Half-open positions in a list of tokens.
struct TokenRange {
  std::size_t begin = 0;
  std::size_t end = 0;

  std::size_t size() const { return end - begin; }
  bool contains(TokenRange other) const { return begin <= other.begin && other.end <= end; }
  friend auto operator<=>(const TokenRange&, const TokenRange&) = default;
};

inline std::span<const std::int32_t> slice(const TokenIds& ids, TokenRange range) {
  return std::span(ids).subspan(range.begin, range.size());
}

/// Tokens of a sequence that are numbered from position 0, and all attend to the same tokens.
struct Strand {
  TokenRange tokens{};
  TokenRange read{};  ///< Counted from its own first token.
  RandomKey key{};
};

struct Sequence {
  TokenIds ids{};
  std::size_t passage_begin = 0;  ///< Tokens from here on have `passage_type`, and those before it type 0.
  std::int32_t passage_type = 0;
  TokenRange read{};  ///< The rows that the head reads.
  RandomKey key{};    ///< Its identity under dropout.
  /// For a model that fuses windows: this is another window of the sequence before it, and shares its logits.
  bool continues = false;
  /// Further copies of the question, at the end of `ids`. Each attends to itself and to the passage, and has
  /// logits of its own in place of the sequence's. Nothing else attends to it.
  std::vector<Strand> copies{};

  /// The question and the passage, without the copies.
  Strand trunk() const {
    return copies.empty() ? Strand{{0, ids.size()}, read, key}
                          : Strand{{0, copies.front().tokens.begin}, {}, key};
  }

  std::size_t count_logits() const { return continues ? 0 : std::max<std::size_t>(copies.size(), 1); }

  void add_copy(const PairTemplate& frame, std::span<const std::int32_t> question, TokenRange rows,
                RandomKey own) {
    const std::size_t begin = ids.size();
    append({frame.prefix, question, frame.middle});
    copies.push_back({{begin, ids.size()}, rows, own});
  }

  void append(std::initializer_list<std::span<const std::int32_t>> parts) {
    for (const auto part : parts) ids.append_range(part);
  }

  static std::size_t control_tokens(const PairTemplate& frame) {
    return frame.prefix.size() + frame.middle.size() + frame.suffix.size();
  }

  /// As in [CLS] question [SEP] passage [SEP]. Control tokens come only from the template, never from text.
  static Sequence pair(const PairTemplate& frame, std::span<const std::int32_t> question,
                       std::span<const std::int32_t> passage) {
    Sequence sequence{.passage_begin = frame.prefix.size() + question.size() + frame.middle.size(),
                      .passage_type = frame.second_type};
    sequence.ids.reserve(sequence.passage_begin + passage.size() + frame.suffix.size());
    sequence.append({frame.prefix, question, frame.middle, passage, frame.suffix});
    sequence.read = {0, sequence.ids.size()};
    return sequence;
  }
};

/// A sequence's logits, [rows, width], on the host.
struct Logits {
  std::span<const double> values{};
  std::span<double> gradient{};  ///< In training: zeros of the same shape, for the loss to add to.
  std::size_t width = 1;
  std::span<std::optional<double>> log_sums{};  ///< For each row, once it has been needed.

  std::size_t rows() const { return values.size() / width; }
  std::span<const double> row(std::size_t index) const { return values.subspan(index * width, width); }
  double& gradient_at(std::size_t row, std::size_t column) const { return gradient[row * width + column]; }

  /// ln softmax(row)[column]. A row's sum is taken once, however many options ask.
  double log_probability(std::size_t index, std::size_t column) const {
    if (!log_sums[index]) log_sums[index] = log_sum_exp(row(index));
    return row(index)[column] - *log_sums[index];
  }
};

}  // namespace legere
