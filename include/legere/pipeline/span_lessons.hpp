// Training samples for the span task. A lesson is the windows that share one softmax: a single window, or all
// of a question's.
//
//     L = (loss of the start + loss of the end) / 2
//
// The classes are "no answer", which is a sequence's first token, and the tokens that answers may start or
// end with. A lone window without boundaries has all its tokens for classes, as in transformers.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "legere/data/labels.hpp"
#include "legere/pipeline/span_reader.hpp"

namespace legere {

/// The tokens of the first document that training points at: the gold answer, widened to the boundaries.
/// Nothing, for an unanswerable question.
inline std::optional<TokenRange> gold_tokens(const SpanExample& example, const SpanQuestion& question) {
  if (example.answers->empty()) return std::nullopt;
  const TextRange bytes = locate_answer(example);
  return detail::naming_example(example.id, [&] {
    const TokenizedPassage& passage = *question.documents.front();
    const std::optional<TokenRange> tokens = passage.tokens_of(bytes);
    require(tokens.has_value(), "the answer holds nothing that the tokenizer keeps");
    const std::optional<TokenRange> widened = passage.widened(*tokens);
    require(widened.has_value(), "the answer lies outside the example's boundaries");
    return widened;
  });
}

class SpanLessons {
 public:
  /// The set refers to `reader`, which must outlive it.
  static TrainingSet training_set(const SpanReader& reader, std::span<const SpanExample> examples,
                                  const LossFunction& loss) {
    const auto lessons = std::make_shared<SpanLessons>(reader, loss);
    TrainingSet set;
    SpanReader::Cache passages(examples);
    for (std::size_t i = 0; i < examples.size(); ++i) lessons->add(examples[i], i, passages, set);
    set.build = [lessons](std::span<const std::size_t> numbers, BatchQueue&) {
      std::vector<Sample> samples;
      samples.reserve(numbers.size());
      for (const std::size_t number : numbers) samples.push_back(lessons->sample(number));
      return samples;
    };
    return set;
  }

  SpanLessons(const SpanReader& reader, LossFunction loss) : reader_(&reader), loss_(std::move(loss)) {}

 private:
  struct Lesson {
    std::shared_ptr<const SpanQuestion> question;
    std::span<const DocumentWindow> windows;
    std::optional<TokenRange> answer;  ///< Only if it lies whole in one of the windows.
  };

  /// The rows whose pooled logits are a class's.
  struct Place {
    std::size_t window = 0;
    TokenRange rows{};
  };

  struct Classes {
    std::vector<Place> places{};
    std::size_t target = 0;
  };

  bool one_softmax() const { return reader_->windowing().policy().one_softmax; }

  void add(const SpanExample& example, std::size_t position, SpanReader::Cache& passages, TrainingSet& set) {
    const auto question = std::make_shared<const SpanQuestion>(reader_->prepare(example, passages));
    const std::optional<TokenRange> answer = gold_tokens(example, *question);
    const auto holds_answer = [&](DocumentWindow window) {
      return answer && window.document == 0 && window.tokens.contains(*answer);
    };
    const std::span all(question->windows);
    if (answer && std::ranges::none_of(all, holds_answer)) {
      ++set.unreachable;
      if (one_softmax()) return;  // It would teach that the whole passage has no answer.
    }
    const std::size_t each = one_softmax() ? all.size() : 1;
    for (std::size_t first = 0; first < all.size(); first += each) {
      const auto windows = all.subspan(first, each);
      lessons_.push_back(
          {question, windows, std::ranges::any_of(windows, holds_answer) ? answer : std::nullopt});
      SampleOrigin& origin = set.origins.emplace_back(SampleOrigin{.example = position, .batch_share = each});
      for (const DocumentWindow window : windows) {
        const Index length = reader_->sequence_length(*question, window);
        origin.tokens += length;
        set.longest_sequence = std::max(set.longest_sequence, length);
      }
    }
  }

  /// `side` is 0 for the start and 1 for the end. Every window's first token is its row `first_row`.
  Classes classes(const Lesson& lesson, std::span<const Logits> logits, std::size_t first_row,
                  std::size_t side) const {
    const TokenizedDocuments& documents = lesson.question->documents;
    const std::size_t gold = !lesson.answer ? 0 : side == 0 ? lesson.answer->begin : lesson.answer->end - 1;
    Classes found;
    if (!one_softmax() && !documents[lesson.windows.front().document]->is_bounded()) {
      for (std::size_t row = 0; row < logits.front().rows(); ++row)
        found.places.push_back({0, {row, row + 1}});
      if (lesson.answer) found.target = first_row + gold - lesson.windows.front().tokens.begin;
      return found;
    }

    const auto logit = [&](Place place) { return pooled_logit(logits[place.window], place.rows, side); };
    found.places.push_back(
        {static_cast<std::size_t>(std::ranges::min_element(logits, {}, no_answer_score) - logits.begin()),
         {0, 1}});
    std::map<std::pair<std::size_t, std::size_t>, std::size_t> class_of;  // By document and token.
    for (std::size_t w = 0; w < lesson.windows.size(); ++w) {
      const auto [document, tokens] = lesson.windows[w];
      for (std::size_t token = tokens.begin; token < tokens.end; ++token) {
        const TokenizedPassage::Token& edges = documents[document]->tokens()[token];
        const bool is_gold = lesson.answer && document == 0 && token == gold;
        if (!is_gold && !(side == 0 ? edges.may_start : edges.may_end)) continue;
        const Place place{
            w, lesson.windows[w].rows_of(documents[document]->speaking_for(token, side, tokens), first_row)};
        const auto [known, is_new] = class_of.try_emplace({document, token}, found.places.size());
        if (is_new) found.places.push_back(place);
        if (logit(place) > logit(found.places[known->second])) found.places[known->second] = place;
        if (is_gold) found.target = known->second;
      }
    }
    return found;
  }

  double loss(const Lesson& lesson, std::span<const Logits> logits, std::size_t first_row) const {
    double total = 0;
    for (std::size_t side = 0; side < 2; ++side) {
      const auto [places, target] = classes(lesson, logits, first_row, side);
      std::vector<double> values;
      values.reserve(places.size());
      for (const auto& [window, rows] : places) values.push_back(pooled_logit(logits[window], rows, side));
      std::vector<double> gradient(places.size());
      total += loss_(values, target, gradient);
      for (std::size_t i = 0; i < places.size(); ++i) {
        const Logits& own = logits[places[i].window];
        for (std::size_t row = places[i].rows.begin; row < places[i].rows.end; ++row)
          own.gradient_at(row, side) += gradient[i] / 2 * std::exp(own.row(row)[side] - values[i]);
      }
    }
    return total / 2;
  }

  Sample sample(std::size_t number) const {
    const Lesson& lesson = lessons_[number];
    Sample result;
    for (std::size_t w = 0; w < lesson.windows.size(); ++w) {
      result.sequences.push_back(reader_->sequence(*lesson.question, lesson.windows[w]));
      result.sequences.back().key = RandomKey{number}[w];
    }
    result.loss = [this, &lesson, first_row = result.sequences.front().passage_begin](
                      std::span<const Logits> logits) { return loss(lesson, logits, first_row); };
    return result;
  }

  const SpanReader* reader_;
  LossFunction loss_;
  std::vector<Lesson> lessons_;
};

}  // namespace legere
