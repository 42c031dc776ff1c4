// The cloze task, as the engine sees it: from examples to choices, scores or training samples.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "legere/data/metrics.hpp"
#include "legere/pipeline/cloze_lessons.hpp"
#include "legere/pipeline/survey.hpp"

namespace legere {

class ClozeTask {
 public:
  using Example = ClozeExample;
  using Result = Choice;
  using Metrics = ClozeMetrics;
  using ErasedHead = AnyClozeHead;
  static constexpr Task kind = Task::cloze;
  static constexpr int usual_batch_size = 32;

  ClozeTask(AnyClozeHead head, AnyLongInput long_input, const Network& network)
      : reader_(std::move(head), std::move(long_input), network) {}

  const AnyHead& head() const { return reader_.head(); }
  const AnyLongInput& long_input() const { return reader_.windowing().policy(); }
  Json to_save() const { return reader_.windowing().to_save(); }

  /// Refuses a bad example now, and not after an hour's work on those before it.
  void check(std::span<const Example> examples) const {
    require_utf8_texts(examples);
    for (const Example& example : examples) reader_.pose(example);
  }

  std::vector<Choice> predict(const Network& network, std::span<const Example> examples,
                              const PredictOptions& options) const {
    Passages<TokenIds> passages(examples);
    const auto prepare = [&](const Example& example) { return reader_.prepare(example, passages); };
    const auto enqueue = [&](const Example& example, const std::shared_ptr<const ClozeQuestion>& question,
                             BatchQueue& queue, Choice& choice) {
      const auto readings = std::make_shared<ClozeReader::Readings>();
      for (const std::size_t option : all_options(example.options.size()))
        readings->push_back(
            {.option = option,
             .probe = question->probe_of[option],
             .in_each_view = std::vector<double>(options.window_scores ? question->views() : 0)});
      if (options.window_scores) {
        for (const TextRange bytes : reader_.places_of_views(example, *question))
          choice.windows.push_back({bytes});
      }
      reader_.find_best_views(queue, question, readings, {});
      queue.then([this, &example, &choice, readings, cut = question->cut] {
        std::vector<double> logits;
        for (const OptionReading& reading : *readings) logits.push_back(reader_.sign() * reading.score);
        std::vector<WindowScores> windows = std::move(choice.windows);
        for (std::size_t view = 0; view < windows.size(); ++view) {
          for (const OptionReading& reading : *readings)
            windows[view].scores.push_back(reading.in_each_view[view]);
        }
        choice = Choice::from_logits(example.options, std::move(logits), reader_.head().higher_is_better);
        choice.windows = std::move(windows);
        choice.question_cut = cut;
        choice.head = head().name;
      });
    };
    return predict_each<Choice>(network, examples, options, prepare, enqueue);
  }

  /// Of options that the model cannot tell apart, it chooses the first.
  std::vector<Survey> survey(std::span<const Example> examples) const {
    Passages<TokenIds> passages(examples);
    std::vector<Survey> surveys;
    for (const Example& example : examples) {
      const auto question = reader_.prepare(example, passages);
      Survey& survey = surveys.emplace_back(Survey::of_lengths(question->length(), question->cut,
                                                               question->passage->size(), question->windows));
      if (!example.label) continue;
      const auto first = std::ranges::find(question->pieces, question->pieces.at(*example.label));
      survey.best_exact = survey.best_f1 =
          std::cmp_equal(first - question->pieces.begin(), *example.label) ? 1 : 0;
    }
    return surveys;
  }

  static Metrics score(std::span<const Example> examples, std::span<const Choice> choices) {
    std::vector<std::size_t> indices(choices.size());
    std::ranges::transform(choices, indices.begin(), &Choice::index);
    return legere::score(examples, indices);
  }

  /// Training data has nothing to say about this task's settings.
  ClozeTask fitted_to(std::span<const Example> /*examples*/, const Json& /*begun*/) const { return *this; }

  /// The set refers to this task, which must outlive it.
  TrainingSet training_set(std::span<const Example> examples, const LossFunction& loss) const {
    require_labels(examples);
    return ClozeLessons::training_set(reader_, examples, loss);
  }

 private:
  ClozeReader reader_;
};

}  // namespace legere
