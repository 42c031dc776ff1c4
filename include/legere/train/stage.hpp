// A stretch of training with one optimizer and one schedule. An ordinary run is one stage, and O2U has three.
// All of a step follows from its number, which is why a run can resume from any.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "legere/optimizers/optimizer.hpp"
#include "legere/train/options.hpp"
#include "legere/train/schedule.hpp"

namespace legere {

/// The independent streams of randomness that a run's seed gives.
struct RunKeys {
  explicit RunKeys(std::uint64_t seed)
      : new_tensors(RandomKey{seed}[0]), order(RandomKey{seed}[1]), dropout(RandomKey{seed}[2]) {}
  RandomKey new_tensors, order, dropout;
};

struct Stage {
  std::string name{};
  std::vector<bool> uses{};  ///< For each sample of the set.
  Index batch_size = 1;
  RunKeys keys{0};
  AnyOptimizer optimizer{};
  Index steps = 0;
  double peak_rate = 0;
  std::function<double(Index steps_done)> rate{};

  Index samples() const { return std::ranges::count(uses, true); }
  Index epoch_steps() const { return divide_up(samples(), batch_size); }

  std::vector<std::size_t> order(Index epoch) const {
    std::vector<std::size_t> numbers = permutation(uses.size(), keys.order[epoch]);
    std::erase_if(numbers, [&](std::size_t number) { return !uses[number]; });
    return numbers;
  }
};

/// Ordinary training. `options.batch_size` must be set.
inline Stage fitting(std::string name, std::vector<bool> uses, const AnyOptimizer& optimizer,
                     const FitOptions& options) {
  Stage stage{std::move(name), std::move(uses), *options.batch_size, RunKeys(options.seed), optimizer};
  require(stage.samples() > 0, "there is nothing to train on");
  stage.steps = options.epochs * stage.epoch_steps();
  if (options.max_steps) stage.steps = std::min<Index>(*options.max_steps, stage.steps);
  stage.peak_rate = options.learning_rate;
  stage.rate = [peak = stage.peak_rate, total = stage.steps, warm_up = options.warm_up](Index done) {
    return peak * warm_up_then_decay(done, total, warm_up);
  };
  return stage;
}

}  // namespace legere
