// The span task: from questions to windows, and from logits to answers or training samples.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "legere/data/dialogue.hpp"
#include "legere/data/labels.hpp"
#include "legere/data/metrics.hpp"
#include "legere/pipeline/reading.hpp"
#include "legere/pipeline/span_decoder.hpp"
#include "legere/pipeline/survey.hpp"

namespace legere {

class SpanTask {
 public:
  using Example = SpanExample;
  using Result = Answer;
  using Metrics = SpanMetrics;
  using ErasedHead = AnySpanHead;
  static constexpr Task kind = Task::span;
  static constexpr int usual_batch_size = 16;

  SpanTask(AnySpanHead head, AnyLongInput long_input, const Network& network)
      : head_(std::move(head)),
        windowing_(std::move(long_input), kind, network),
        tokenizer_(network.tokenizer()) {
    const Config saved = network.checkpoint().settings_for(kind);
    const SpanSettings given = head_.settings();
    max_answer_length_ = given.max_answer_length.value_or(saved.get("max_answer_length", 64));
    no_answer_ = given.no_answer.value_or(saved.get("no_answer", false));
    whole_words_ = given.whole_words.value_or(saved.get("whole_words", true));
    require(max_answer_length_ >= 1, "the maximum answer length must be at least 1 token, not ",
            max_answer_length_);
  }

  const AnyHead& head() const { return head_; }
  const AnyLongInput& long_input() const { return windowing_.policy(); }

  Json to_save() const {
    Json settings = windowing_.to_save();
    settings.update({{"max_answer_length", max_answer_length_},
                     {"no_answer", no_answer_},
                     {"whole_words", whole_words_}});
    return settings;
  }

  /// Any text is a valid question and a valid passage.
  static void check(std::span<const Example> examples) {
    require_utf8_texts(examples);
    for (const Example& example : examples) detail::naming_example(example.id, [&] { question_of(example); });
  }

  std::vector<Answer> predict(const Network& network, std::span<const Example> examples,
                              const PredictOptions& options) const {
    require(options.top_k >= 1, "top_k must be at least 1, not ", options.top_k);
    const SpanDecoder::Rules rules{static_cast<std::size_t>(max_answer_length_), no_answer_,
                                   static_cast<std::size_t>(options.top_k), options.disjoint};
    Passages<TokenizedPassage> passages(examples);
    const auto enqueue = [&](const Example&, const Question& question, BatchQueue& queue, Answer& answer) {
      const auto decoder = std::make_shared<SpanDecoder>(question.passage, rules);
      for (const TokenRange window : question.windows) {
        Sequence input = sequence(question, window);
        const std::size_t first_row = input.passage_begin;
        queue.add(std::move(input),
                  [=](const Logits& logits) { decoder->add_window(logits, window, first_row); });
      }
      queue.then([&answer, decoder, cut = question.cut] {
        answer = decoder->finish();
        answer.question_cut = cut;
      });
    };
    return predict_each<Answer>(
        network, examples, options, [&](const Example& example) { return prepare(example, passages); },
        enqueue);
  }

  std::vector<Survey> survey(std::span<const Example> examples) const {
    Passages<TokenizedPassage> passages(examples);
    std::vector<Survey> surveys;
    for (const Example& example : examples) {
      const Question question = prepare(example, passages);
      Survey& survey = surveys.emplace_back(Survey::of_lengths(
          question.ids.size(), question.cut, question.passage->ids().size(), question.windows));
      if (!example.answers) continue;
      if (example.answers->empty() && (no_answer_ || question.passage->ids().empty()))
        survey.best_exact = survey.best_f1 = 1;
      AnswerReach reach(*question.passage, question.windows, max_answer_length_, survey);
      for (const GoldAnswer& answer : *example.answers) reach.add(answer);
    }
    return surveys;
  }

  static Metrics score(std::span<const Example> examples, std::span<const Answer> answers) {
    std::vector<std::string> texts(answers.size());
    std::ranges::transform(answers, texts.begin(), &Answer::text);
    return legere::score(examples, texts);
  }

  /// The task as it should decode after training on `examples`. Settings that the head gave stay as they are.
  SpanTask fitted_to(std::span<const Example> examples) const {
    require_labels(examples);
    SpanTask fitted = *this;
    Passages<TokenizedPassage> passages(examples);
    for (const Example& example : examples) {
      const std::optional<TokenRange> answer = gold_tokens(example, *tokenize(example, passages));
      if (!answer && !head_.settings().no_answer) fitted.no_answer_ = true;
      if (answer && !head_.settings().max_answer_length) {
        fitted.max_answer_length_ = std::max(fitted.max_answer_length_, static_cast<int>(answer->size()));
      }
    }
    return fitted;
  }

  /// One sample for each window. The set refers to this task, which must outlive it.
  TrainingSet training_set(std::span<const Example> examples, const LossFunction& loss) const {
    require_labels(examples);
    std::vector<Lesson> lessons;
    TrainingSet set;
    Passages<TokenizedPassage> passages(examples);
    for (const Example& example : examples) {
      const auto question = std::make_shared<const Question>(prepare(example, passages));
      const std::optional<TokenRange> answer = gold_tokens(example, *question->passage);
      bool taught = false;
      for (const TokenRange window : question->windows) {
        const bool holds_answer = answer && window.contains(*answer);
        lessons.push_back({question, window, holds_answer ? answer : std::nullopt});
        taught = taught || holds_answer;
        const auto tokens = static_cast<Index>(Sequence::control_tokens(tokenizer_.pair_template()) +
                                               question->ids.size() + window.size());
        set.origins.push_back(
            {.example = static_cast<std::size_t>(&example - examples.data()), .tokens = tokens});
        set.longest_sequence = std::max(set.longest_sequence, tokens);
      }
      if (answer && !taught) ++set.unreachable;
    }
    set.build = [this, loss, lessons = std::move(lessons)](std::span<const std::size_t> numbers,
                                                           BatchQueue&) {
      std::vector<Sample> samples;
      samples.reserve(numbers.size());
      for (const std::size_t number : numbers)
        samples.push_back(sample(lessons[number], RandomKey{number}, loss));
      return samples;
    };
    return set;
  }

 private:
  struct Question {
    TokenIds ids;
    bool cut = false;
    std::shared_ptr<const TokenizedPassage> passage;
    std::vector<TokenRange> windows;
  };

  struct Lesson {
    std::shared_ptr<const Question> question;
    TokenRange window;
    std::optional<TokenRange> answer;  ///< Only if it lies whole in the window.
  };

  std::shared_ptr<const TokenizedPassage> tokenize(const Example& example,
                                                   Passages<TokenizedPassage>& passages) const {
    return passages.get(example.context, [&] {
      return detail::naming_example(
          example.id, [&] { return TokenizedPassage(tokenizer_, example.context, whole_words_); });
    });
  }

  Question prepare(const Example& example, Passages<TokenizedPassage>& passages) const {
    Question question;
    detail::naming_example(example.id, [&] {
      const auto [text, cut] = question_of(example);
      question.ids = tokenizer_.encode(std::string_view(text).substr(trim(text, {0, text.size()}).begin)).ids;
      question.cut = cut;
    });
    // A dialogue comes newest turn first, so its oldest turns are the ones cut.
    if (question.ids.size() > windowing_.longest_question()) {
      question.ids.resize(windowing_.longest_question());
      question.cut = true;
    }
    question.passage = tokenize(example, passages);
    question.windows = windowing_.windows(question.passage->ids().size(), question.ids.size());
    return question;
  }

  /// Nothing, for an unanswerable question.
  static std::optional<TokenRange> gold_tokens(const Example& example, const TokenizedPassage& passage) {
    if (example.answers->empty()) return std::nullopt;
    const std::optional<TokenRange> tokens = passage.tokens_of(locate_answer(example));
    require(tokens.has_value(), "example \"", example.id,
            "\": the answer holds nothing that the tokenizer keeps");
    return tokens;
  }

  Sequence sequence(const Question& question, TokenRange window) const {
    return Sequence::pair(tokenizer_.pair_template(), question.ids, slice(question.passage->ids(), window));
  }

  /// L = (loss of the start + loss of the end) / 2, each over the sequence's real tokens.
  Sample sample(const Lesson& lesson, RandomKey key, const LossFunction& loss) const {
    Sequence input = sequence(*lesson.question, lesson.window);
    input.key = key[0];
    std::array<std::size_t, 2> targets{0, 0};
    if (lesson.answer) {
      const std::size_t start = input.passage_begin + lesson.answer->begin - lesson.window.begin;
      targets = {start, start + lesson.answer->size() - 1};
    }
    return {{std::move(input)}, [targets, &loss](std::span<const Logits> outputs) {
              const Logits& logits = outputs.front();
              std::vector<double> column(logits.rows());
              std::vector<double> gradient(logits.rows());
              double total = 0;
              for (std::size_t side = 0; side < 2; ++side) {
                for (std::size_t i = 0; i < column.size(); ++i) column[i] = logits.row(i)[side];
                total += loss(column, targets[side], gradient);
                for (std::size_t i = 0; i < column.size(); ++i)
                  logits.gradient_at(i, side) += gradient[i] / 2;
              }
              return total / 2;
            }};
  }

  AnySpanHead head_;
  Windowing windowing_;
  Tokenizer tokenizer_;
  int max_answer_length_ = 0;
  bool no_answer_ = false;
  bool whole_words_ = true;
};

}  // namespace legere
