// What a run puts aside: its whole state from time to time, and the best model so far. Without a folder there
// are no saves, and the best model stays in memory.
#pragma once

#include <algorithm>
#include <chrono>
#include <string>
#include <vector>

#include "legere/train/parameter_files.hpp"
#include "legere/train/run_folder.hpp"
#include "legere/train/run_state.hpp"
#include "legere/train/updater.hpp"

namespace legere {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

class Saver {
 public:
  /// `folder` may be null.
  Saver(RunFolder* folder, const Learner& learner, const FitOptions& options)
      : folder_(folder), learner_(&learner), options_(&options) {}

  /// By the clock, saving takes at most a twentieth of the time.
  bool is_due(Index step) const {
    if (folder_ == nullptr) return false;
    if (const std::optional<int> every = options_->folder.save_every) return step % *every == 0;
    return since_save_.seconds() >= std::max(300.0, 20 * save_seconds_);
  }

  void save(const RunState& state, const Updater& updater) {
    if (folder_ == nullptr) return;
    const Stopwatch saving;
    std::vector<std::string> files{state_file(state)};
    options_->ranks.on_first([&] {
      std::vector<TensorToWrite> tensors;
      add_parameters(tensors, table(), parameters().source());
      for (const auto& [prefix, moments] : updater.moments())
        add_parameters(tensors, table(), parameters().read(moments), prefix);
      write_safetensors(folder_->file(files.front()), tensors);
    });
    if (const auto kept = state.kept(options_->keep)) files.push_back(best_file(kept->step));
    folder_->commit(state.to_save(), files);
    save_seconds_ = saving.seconds();
    since_save_ = {};
  }

  void restore(const RunState& state, const Updater& updater) const {
    read(state_file(state), [&](const Weights& weights) {
      parameters().assign(stored_parameters(weights, table()));
      for (const auto& [prefix, moments] : updater.moments())
        parameters().write(stored_parameters(weights, table(), prefix), moments.view);
    });
  }

  void keep_as_best(Index step) {
    if (folder_ == nullptr) {
      if (!best_.view) best_ = parameters().zeros();
      return learner_->device().copy(parameters().values(), best_.view);
    }
    options_->ranks.on_first([&] {
      std::vector<TensorToWrite> tensors;
      add_parameters(tensors, table(), parameters().source());
      write_safetensors(folder_->file(best_file(step)), tensors);
      folder_->prune(best_file(step));
    });
  }

  void return_to_best(Index step) const {
    if (folder_ == nullptr) return parameters().assign(parameters().read(best_));
    read(best_file(step),
         [&](const Weights& weights) { parameters().assign(stored_parameters(weights, table())); });
  }

 private:
  static std::string state_file(const RunState& state) {
    return concat("state-", state.stage, "-", state.step(), ".safetensors");
  }
  static std::string best_file(Index step) { return concat("best-", step, ".safetensors"); }

  const nn::ParameterTable& table() const { return learner_->table(); }
  const nn::TrainableParameters& parameters() const { return learner_->parameters(); }

  /// No rank goes on, and so none deletes the file, until all have read it.
  void read(const std::string& name, const std::function<void(const Weights&)>& use) const {
    options_->ranks.together([&] {
      use(Weights::open_file(folder_->file(name)));
      return Json();
    });
  }

  RunFolder* folder_;
  const Learner* learner_;
  const FitOptions* options_;
  OwnedTensor best_;
  Stopwatch since_save_;
  double save_seconds_ = 0;
};

}  // namespace legere
