// The members of Engine that learn from labels: fitting, calibrating and gradients.
#pragma once

#include <map>
#include <span>
#include <utility>
#include <vector>

#include "legere/pipeline/engine.hpp"
#include "legere/pipeline/fit.hpp"

namespace legere {

template <class T>
auto Engine<T>::score_dev(const T& task, const Network& network, std::span<const Example> dev,
                          PredictOptions options, [[maybe_unused]] bool calibrates) -> DevResult {
  options.top_k = Calibration::rivals;
  options.disjoint = false;
  std::vector<Result> results = predict_in_shares(task, network, dev, options);
  if constexpr (T::kind == Task::span) {
    if (calibrates) return {task.calibrated_on(dev, results), score(dev, results)};
  }
  return {task, score(dev, results)};
}

template <class T>
auto Engine<T>::calibrate(std::span<const Example> dev, const PredictOptions& options) -> Metrics {
  require(T::kind == Task::span, "only a span model has a confidence and a threshold to calibrate");
  require_labels(dev);
  check(dev);
  DevResult result = score_dev(task_, network_, dev, options, true);
  task_ = result.task;
  return std::move(result.metrics);
}

template <class T>
FitReport Engine<T>::fit(std::span<const Example> examples, std::span<const Example> dev,
                         FitOptions options) {
  options.check();
  require(!options.patience || !dev.empty(), "stopping early needs a dev set");
  if (!dev.empty()) require_labels(dev);
  check(dev);
  const T task = task_.fitted_to(examples, RunFolder::begun(options.folder));
  const bool calibrates = T::kind == Task::span && options.calibrate && !dev.empty();
  std::map<Index, T> calibrated;  // By the step at which the model was scored.
  T result = task;
  FitJob job{
      .course = {task.training_set(examples, loss_.evaluate), optimizer_, task.long_input().o2u},
      .identity = [&] { return identity(task, examples, dev); },
      .id_of = [&](std::size_t example) { return examples[example].id; },
      .finish =
          [&](const Network& trained, const FitReport& report) {
            if (!calibrates) return;
            const auto known = calibrated.find(report.kept->step);  // Unless the run resumed since.
            result = known != calibrated.end()
                         ? known->second
                         : score_dev(task, trained, dev,
                                     {.on_progress = options.on_progress, .ranks = options.ranks}, true)
                               .task;
          },
      .save =
          [&](const Network& trained) {
            save_checkpoint(trained, task.head(), result.to_save(), options.folder.path, {.overwrite = true});
          }};
  options.batch_size = job.course.set.samples_in(options.batch_size.value_or(T::usual_batch_size));
  if (job.course.o2u) job.course.o2u->check();
  if (!dev.empty()) {
    const auto on_progress = [&options](const Progress& progress) {
      options.stop_if_asked();
      if (options.on_progress) options.on_progress(progress);
    };
    job.course.score_dev = [&, on_progress](const Learner& learner, Index step) {
      const DevResult scored = score_dev(task, network_.with_values(learner.parameters().source()), dev,
                                         {.on_progress = on_progress, .ranks = options.ranks}, calibrates);
      calibrated.insert_or_assign(step, scored.task);
      return scored.metrics.measures().back().value;
    };
    if (options.keep == FitOptions::Keep::least_loss)
      job.course.dev_set = task.training_set(dev, loss_.evaluate);
  }

  network_ = network_.without_packed_weights();  // Training needs their memory.
  Fitted fitted = fit_network(network_, job, options);
  if constexpr (T::kind == Task::span) {
    if (fitted.reused) result = task.calibrated_as(Config(options.folder.path / settings_file));
  }
  network_ = fitted.network;
  task_ = result;
  return std::move(fitted.report);
}

template <class T>
Json Engine<T>::identity(const T& task, std::span<const Example> examples,
                         std::span<const Example> dev) const {
  Json identity = task.to_save();
  identity.update({{"the training data", Fingerprint::of(examples)}, {"the dev data", Fingerprint::of(dev)}});
  if constexpr (T::kind == Task::span) {
    if (identity.at("boundaries") == "given")
      identity["the boundaries"] = Fingerprint::of_boundaries(examples) + Fingerprint::of_boundaries(dev);
  }
  add_policy(identity, "head", task.head().name, task.head().recorded);
  add_policy(identity, "loss", loss_.name, loss_.recorded);
  add_policy(identity, "optimizer", optimizer_.name, optimizer_.recorded);
  if (const std::optional<O2u>& o2u = task.long_input().o2u)
    add_policy(identity, "denoising", "O2U", o2u->record());
  return identity;
}

template <class T>
void Engine<T>::check_for_training(std::span<const Example> examples) const {
  task_.training_set(examples, loss_.evaluate);
}

template <class T>
Gradients Engine<T>::gradients(std::span<const Example> examples) const {
  Learner learner = network_.learner({});
  return compute_gradients(learner, task_.training_set(examples, loss_.evaluate), std::nullopt);
}

template <class T>
GradientCheck Engine<T>::check_gradients(std::span<const Example> examples, std::uint64_t seed) const {
  Learner learner = network_.learner({});
  return legere::check_gradients(learner, task_.training_set(examples, loss_.evaluate), RandomKey{seed});
}

}  // namespace legere
