// What a user asks of a training run.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "legere/core/progress.hpp"
#include "legere/core/ranks.hpp"
#include "legere/train/report.hpp"

namespace legere {

/// Where a run saves itself as it goes. The same call goes on from the last save, and the folder ends as a
/// checkpoint.
struct RunFolderOptions {
  std::filesystem::path path{};     ///< If empty, the run lives in memory alone.
  std::optional<int> save_every{};  ///< In steps. Unset, every five minutes or so.
  bool overwrite = false;           ///< Allow a folder that holds another run or model, and replace that.
  bool reuse = false;               ///< If the folder holds this very run, finished, take its result.
};

struct FitOptions {
  /// Which of the models that were scored on the dev set is the result. Among equals it is the later.
  enum class Keep : std::uint8_t { best_score, least_loss, last };
  static constexpr std::array keep_names{"best-score", "least-loss", "last"};

  int epochs = 3;
  double learning_rate = 2e-5;  ///< The peak, reached after the warm-up; it then falls linearly towards 0.
  /// Samples in an update: (question, option) pairs for the discriminator, questions for other cloze heads,
  /// windows for span. 32, or 16 for span.
  std::optional<int> batch_size{};
  std::optional<int> max_steps{};   ///< Ends the run, and its schedule, before the epochs do.
  std::optional<double> dropout{};  ///< In place of the checkpoint's rates.
  std::uint64_t seed = 0;
  double warm_up = 0.1;  ///< A share of all steps.
  double clip_norm = 1;  ///< The largest norm of the whole gradient; 0 turns clipping off.
  ProgressCallback on_progress{};
  std::function<void(const DevScore&)> on_dev_score{};

  Keep keep = Keep::best_score;
  std::optional<int> dev_every{};  ///< In steps. Unset, after each epoch. The last step is always scored.
  std::optional<int> patience{};   ///< Stop after this many dev scores in a row that are no better.
  std::optional<double> memory{};  ///< The most to use on the device, in GB. Unset, what is free.
  RunFolderOptions folder{};
  Ranks ranks{};
  /// Asked before each micro-batch. On true, the run saves itself and throws Interrupted.
  std::function<bool()> should_stop{};
  std::function<void(const FitPlan&)> on_plan{};  ///< Before the first step.
  std::function<void(const std::string&)> on_warning{};
  bool calibrate = true;  ///< For span, with a dev set: fit the confidence and the no-answer threshold on it.

  void check() const {
    const auto at_least_one = [](const char* what, std::optional<int> value) {
      require(value.value_or(1) >= 1, what, " must be at least 1, not ", value.value_or(1));
    };
    at_least_one("epochs", epochs);
    at_least_one("the batch size", batch_size);
    at_least_one("the maximum of steps", max_steps);
    at_least_one("the steps between dev scores", dev_every);
    at_least_one("the steps between saves", folder.save_every);
    at_least_one("the patience", patience);
    require(std::isfinite(learning_rate) && learning_rate >= 0,
            "the learning rate must not be negative, and is ", learning_rate);
    const double rate = dropout.value_or(0);
    require(rate >= 0 && rate < 1, "dropout must be at least 0 and below 1, not ", rate);
    require(warm_up >= 0 && warm_up < 1, "the warm-up must be a share of at least 0 and below 1, not ",
            warm_up);
    require(clip_norm >= 0, "the clipping norm must not be negative, and is ", clip_norm);
    require(memory.value_or(1) > 0, "the memory must be more than 0 GB, not ", memory.value_or(1));
  }

  /// Those that decide the result.
  Json record() const {
    return {{"epochs", epochs},
            {"learning_rate", learning_rate},
            {"batch_size", json_of(batch_size)},
            {"max_steps", json_of(max_steps)},
            {"dropout", json_of(dropout)},
            {"seed", seed},
            {"warm_up", warm_up},
            {"clip_norm", clip_norm},
            {"keep", json_of(keep_names, keep)},
            {"dev_every", json_of(dev_every)},
            {"patience", json_of(patience)}};
  }

  void stop_if_asked() const {
    if (should_stop && should_stop()) throw Interrupted();
  }
};

}  // namespace legere
