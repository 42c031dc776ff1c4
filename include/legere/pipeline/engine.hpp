// Predicting, training and saving, over erased policies. Policies are called once for each sample or step,
// where an indirect call costs nothing, so this is compiled once for each task and not for each pipeline.
// The long members are defined outside the class, which lets a build compile them just once; those
// that learn are in engine_training.hpp.
#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "legere/losses/loss.hpp"
#include "legere/optimizers/optimizer.hpp"
#include "legere/pipeline/cloze_task.hpp"
#include "legere/pipeline/pairing.hpp"
#include "legere/pipeline/save.hpp"
#include "legere/pipeline/sharding.hpp"
#include "legere/pipeline/span_task.hpp"
#include "legere/train/gradient_check.hpp"
#include "legere/train/options.hpp"

namespace legere {

struct LoadOptions {
  ProgressCallback on_progress{};  ///< Of downloads.
  bool for_training = false;  ///< Leave the packing of the weights to the first prediction, if there is one.
};

/// The interface of every Pipeline. Its const members may be called from any number of threads.
template <class TaskType>
class Engine {
 public:
  using Example = typename TaskType::Example;
  using Result = typename TaskType::Result;
  using Metrics = typename TaskType::Metrics;
  using Member = Engine;  ///< What an ensemble holds of a pipeline.

  /// Finds or downloads a checkpoint, for a caller that wants to look at it before it loads a pipeline.
  static Checkpoint open_checkpoint(const std::filesystem::path& folder_or_id,
                                    const LoadOptions& options = {});

  Result predict(const Example& example, const PredictOptions& options = {}) const {
    return std::move(predict(std::span(&example, 1), options).front());
  }

  /// In the order of the examples. Faster than one at a time when the texts are short.
  std::vector<Result> predict(std::span<const Example> examples, const PredictOptions& options = {}) const;

  /// The official metrics, on labelled examples.
  Metrics evaluate(std::span<const Example> examples, const PredictOptions& options = {}) const;

  /// The official metrics of results already at hand.
  static Metrics score(std::span<const Example> examples, std::span<const Result> results);

  /// Fine-tunes from the unrounded values. If it throws, the pipeline is as it was.
  FitReport fit(std::span<const Example> examples, const FitOptions& options = {}) {
    return fit(examples, {}, options);
  }

  /// The same, scoring `dev` on the way, and keeping the model that does best on it.
  FitReport fit(std::span<const Example> examples, std::span<const Example> dev, FitOptions options);

  /// For span: fits the confidence and the no-answer threshold on labelled examples, as `fit` does on its dev
  /// set. Returns the metrics on them that result.
  Metrics calibrate(std::span<const Example> dev, const PredictOptions& options = {});

  /// Writes a checkpoint folder: weights in fp32, config, tokenizer, and the settings in legere.json.
  void save(const std::filesystem::path& folder, const SaveOptions& options = {}) const;

  /// Throws what `predict` would throw about these examples, without running the model.
  void check(std::span<const Example> examples) const;

  /// Likewise for `fit`, which also needs every label to be there and to match its text.
  void check_for_training(std::span<const Example> examples) const;

  /// Each example's lengths, and the best score that the windows and the answer limit allow.
  std::vector<Survey> survey(std::span<const Example> examples) const;

  /// The mean loss over all samples of `examples` and its gradients, with dropout off.
  Gradients gradients(std::span<const Example> examples) const;

  /// Compares every tensor's gradient with finite differences. Needs Cpu<Fp64>, and suits tiny models.
  GradientCheck check_gradients(std::span<const Example> examples, std::uint64_t seed = 0) const;

  /// The head's tensors that the checkpoint lacks. `fit` makes them; until then `predict` and `save` refuse.
  const std::vector<std::string>& new_tensors() const { return network_.missing_tensors(); }
  /// The checkpoint's tensors that this model has no use for.
  const std::vector<std::string>& unused_tensors() const { return network_.unused_tensors(); }
  const Shape& shape() const { return network_.model().architecture().shape; }
  const DeviceInfo& device() const { return network_.device().info(); }
  /// The lengths and decoding rules in force, as `save` writes them.
  Json settings() const { return task_.to_save(); }

 protected:
  struct Policies {
    AnyEncoder encoder{};
    typename TaskType::ErasedHead head{};
    AnyLoss loss{};
    AnyOptimizer optimizer{};
    AnyLongInput long_input{};
    std::shared_ptr<const Device> device{};
    bool for_training = false;
    bool long_input_is_default = false;  ///< The caller gave no value of it.
  };

  Engine(const Checkpoint& checkpoint, const Policies& policies);

 private:
  struct DevResult {
    TaskType task;
    Metrics metrics;
  };

  static DevResult score_dev(const TaskType& task, const Network& network, std::span<const Example> dev,
                             PredictOptions options, bool calibrates);
  Json identity(const TaskType& task, std::span<const Example> examples, std::span<const Example> dev) const;

  AnyLoss loss_;
  AnyOptimizer optimizer_;
  Network network_;
  TaskType task_;
};

template <class T>
Engine<T>::Engine(const Checkpoint& checkpoint, const Policies& policies)
    : loss_(policies.loss),
      optimizer_(policies.optimizer),
      network_(checkpoint, policies.encoder, policies.head, policies.device, policies.long_input.fusion),
      task_(policies.head, policies.long_input, network_) {
  if (const auto problem = pairing_problem(T::kind, policies.head, loss_, policies.long_input))
    fail(*problem);
  require(
      !policies.long_input_is_default || policies.long_input.shares_passage ||
          !checkpoint.settings_for(T::kind).get("shares_passage", false),
      checkpoint.name,
      " was trained with SharedPassage; name that policy, or pass load a value of another to read with it");
  if (network_.is_ready() && !policies.for_training) network_.packed();
}

template <class T>
Checkpoint Engine<T>::open_checkpoint(const std::filesystem::path& folder_or_id, const LoadOptions& options) {
  return Checkpoint::open(folder_or_id.string(), options.on_progress);
}

template <class T>
auto Engine<T>::predict(std::span<const Example> examples, const PredictOptions& options) const
    -> std::vector<Result> {
  if (!options.keep_going) {
    check(examples);
    return predict_in_shares(task_, network_, examples, options);
  }
  std::vector<Result> results(examples.size());
  std::vector<Example> sound;
  for (std::size_t i = 0; i < examples.size(); ++i) {
    try {
      check(examples.subspan(i, 1));
      sound.push_back(examples[i]);
    } catch (const Error& error) {
      results[i].error = error.what();
    }
  }
  std::vector<Result> answered = predict_in_shares(task_, network_, std::span<const Example>(sound), options);
  auto next = answered.begin();
  for (Result& result : results) {
    if (result.error.empty()) result = std::move(*next++);
  }
  return results;
}

template <class T>
auto Engine<T>::evaluate(std::span<const Example> examples, const PredictOptions& options) const -> Metrics {
  require_labels(examples);
  return score(examples, predict(examples, options));
}

template <class T>
auto Engine<T>::score(std::span<const Example> examples, std::span<const Result> results) -> Metrics {
  for (const Result& result : results) require(result.error.empty(), result.error);
  return T::score(examples, results);
}

template <class T>
void Engine<T>::save(const std::filesystem::path& folder, const SaveOptions& options) const {
  save_checkpoint(network_, task_.head(), task_.to_save(), folder, options);
}

template <class T>
void Engine<T>::check(std::span<const Example> examples) const {
  task_.check(examples);
}

template <class T>
std::vector<Survey> Engine<T>::survey(std::span<const Example> examples) const {
  check(examples);
  return task_.survey(examples);
}

#ifdef LEGERE_PRECOMPILED
extern template class Engine<ClozeTask>;
extern template class Engine<SpanTask>;
#endif

}  // namespace legere
