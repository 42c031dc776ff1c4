// The span task, as the engine sees it: from examples to answers, scores or training samples.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "legere/data/metrics.hpp"
#include "legere/pipeline/calibrate.hpp"
#include "legere/pipeline/span_decoder.hpp"
#include "legere/pipeline/span_lessons.hpp"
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
        reader_(std::move(long_input), network,
                edges_of(head_.given, network.checkpoint().settings_for(kind))) {
    const Config saved = network.checkpoint().settings_for(kind);
    max_answer_length_ = head_.given.max_answer_length.value_or(saved.get("max_answer_length", 64));
    no_answer_ = head_.given.no_answer.value_or(saved.get("no_answer", false));
    calibration_ = Calibration::read(saved);
    require(max_answer_length_ >= 1, "the maximum answer length must be at least 1 token, not ",
            max_answer_length_);
  }

  const AnyHead& head() const { return head_; }
  const AnyLongInput& long_input() const { return reader_.windowing().policy(); }

  Json to_save() const {
    Json settings = reader_.windowing().to_save();
    settings.update({{"max_answer_length", max_answer_length_},
                     {"no_answer", no_answer_},
                     {"whole_words", reader_.edges().whole_words},
                     {"boundaries", json_of(boundaries_names, reader_.edges().boundaries)}});
    settings.update(calibration_.to_save());
    return settings;
  }

  /// Any text is a valid question and a valid passage.
  void check(std::span<const Example> examples) const {
    require_utf8_texts(examples);
    for (const Example& example : examples) {
      detail::naming_example(example.id, [&] {
        question_of(example);
        check_boundaries(example.context, example.boundaries);
        for (const Document& other : example.other_documents) {
          require_utf8(other.text);
          check_boundaries(other.text, other.boundaries);
        }
      });
    }
  }

  std::vector<Answer> predict(const Network& network, std::span<const Example> examples,
                              const PredictOptions& options) const {
    require(options.top_k >= 1, "top_k must be at least 1, not ", options.top_k);
    const SpanDecoder::Rules rules{static_cast<std::size_t>(max_answer_length_), no_answer_,
                                   static_cast<std::size_t>(options.top_k), options.disjoint, calibration_};
    SpanReader::Cache passages(examples);
    const auto enqueue = [&](const Example&, const SpanQuestion& question, BatchQueue& queue,
                             Answer& answer) {
      const auto decoder = std::make_shared<SpanDecoder>(question.documents, rules);
      for (const DocumentWindow window : question.windows) {
        Sequence input = reader_.sequence(question, window);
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
        network, examples, options,
        [&](const Example& example) { return reader_.prepare(example, passages); }, enqueue);
  }

  /// Of each example's own `context`.
  std::vector<Survey> survey(std::span<const Example> examples) const {
    SpanReader::Cache passages(examples);
    std::vector<Survey> surveys;
    for (const Example& example : examples) {
      const SpanQuestion question = reader_.prepare(example, passages);
      const TokenizedPassage& passage = *question.documents.front();
      const std::vector<TokenRange> windows =
          reader_.windowing().windows(passage.ids().size(), question.ids.size());
      Survey& survey = surveys.emplace_back(
          Survey::of_lengths(question.ids.size(), question.cut, passage.ids().size(), windows));
      if (!example.answers) continue;
      if (example.answers->empty() && (no_answer_ || passage.ids().empty()))
        survey.best_exact = survey.best_f1 = 1;
      AnswerReach reach(passage, windows, max_answer_length_, survey);
      for (const GoldAnswer& answer : *example.answers) reach.add(answer);
    }
    return surveys;
  }

  static Metrics score(std::span<const Example> examples, std::span<const Answer> answers) {
    std::vector<std::string> texts(answers.size());
    std::vector<double> confidences(answers.size());
    std::ranges::transform(answers, texts.begin(), &Answer::text);
    std::ranges::transform(answers, confidences.begin(), &Answer::confidence);
    Metrics metrics = legere::score(examples, texts);
    metrics.calibration_error = calibration_error(confidences, metrics.exact_each);
    return metrics;
  }

  /// The task as it should decode after training on `examples`. Settings that the head gave stay as they are.
  /// `begun` is the identity of the run that this one goes on with, if any.
  SpanTask fitted_to(std::span<const Example> examples, const Json& begun) const {
    require_labels(examples);
    SpanTask fitted = calibrated_as({});
    if (!head_.given.boundaries && !begun.empty() && !begun.contains("boundaries"))
      fitted.reader_.set_boundaries(Boundaries::none);
    SpanReader::Cache passages(examples);
    for (const Example& example : examples) {
      const std::optional<TokenRange> answer =
          gold_tokens(example, fitted.reader_.prepare(example, passages));
      if (!answer && !head_.given.no_answer) fitted.no_answer_ = true;
      if (answer && !head_.given.max_answer_length)
        fitted.max_answer_length_ = std::max(fitted.max_answer_length_, static_cast<int>(answer->size()));
    }
    return fitted;
  }

  /// The task calibrated on these answers, which it then decides again. They list their 20 best spans.
  SpanTask calibrated_on(std::span<const Example> examples, std::span<Answer> answers) const {
    SpanTask calibrated = *this;
    calibrated.calibration_ = fit_calibration(examples, answers, no_answer_);
    for (Answer& answer : answers) calibrated.calibration_.apply(answer, no_answer_);
    return calibrated;
  }

  SpanTask calibrated_as(const Config& saved) const {
    SpanTask calibrated = *this;
    calibrated.calibration_ = Calibration::read(saved);
    return calibrated;
  }

  /// The set refers to this task, which must outlive it.
  TrainingSet training_set(std::span<const Example> examples, const LossFunction& loss) const {
    require_labels(examples);
    return SpanLessons::training_set(reader_, examples, loss);
  }

 private:
  /// A saved model that names no boundaries was trained without.
  static AnswerEdges edges_of(const SpanSettings& given, const Config& saved) {
    const auto name = saved.get<std::string>("boundaries", saved.values().empty() ? "given" : "none");
    const auto* const found = std::ranges::find(boundaries_names, name);
    require(found != boundaries_names.end(), saved.source(), ": boundaries must be one of ",
            comma_separated(boundaries_names));
    return {given.whole_words.value_or(saved.get("whole_words", true)),
            given.boundaries.value_or(static_cast<Boundaries>(found - boundaries_names.begin()))};
  }

  void check_boundaries(std::string_view text, std::span<const TextRange> boundaries) const {
    if (reader_.edges().boundaries == Boundaries::given) require_within(text, boundaries);
  }

  AnySpanHead head_;
  SpanReader reader_;
  int max_answer_length_ = 0;
  bool no_answer_ = false;
  Calibration calibration_;
};

}  // namespace legere
