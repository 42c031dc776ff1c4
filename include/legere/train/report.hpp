// What a training run tells its caller: before the first step, on the way, and at the end.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "legere/task/runner.hpp"

namespace legere {

struct FitPlan {
  MicroBatching batching{};
  Index bytes = 0;       ///< The estimated peak on the device.
  Index steps = 0;       ///< In all stages.
  Index steps_done = 0;  ///< More than 0 when the run resumes.
  double seconds = 0;    ///< For the steps that are left, from a short trial. Dev scores come on top.
};

struct DevScore {
  Index step = 0;
  double score = 0;              ///< Accuracy or F1, in percent.
  std::optional<double> loss{};  ///< Only if the run keeps the model of least loss.
};

/// A training sample as O2U ranks it.
struct Suspect {
  std::string id{};
  std::size_t example = 0;              ///< Its position in the data.
  std::optional<std::size_t> option{};  ///< If the sample judges one option alone.
  std::size_t window = 0;
  bool gold = false;       ///< The sample says that its window supports the labelled option.
  double excess_loss = 0;  ///< Its loss less the mean loss, summed over the cycles' epochs.
  bool dropped = false;
};

/// Under O2U, the losses and scores are those of the last stage.
struct FitReport {
  std::size_t samples = 0;
  std::vector<double> losses{};  ///< The mean over each step's samples.
  std::vector<DevScore> dev_scores{};
  std::size_t unreachable = 0;     ///< Span answers that lie whole in no window, and so were not taught.
  std::optional<DevScore> kept{};  ///< That of the resulting model.
  bool stopped_early = false;
  std::vector<Suspect> suspects{};  ///< The most suspect first.
  double seconds = 0;               ///< Over all sittings of a resumed run.
};

}  // namespace legere
