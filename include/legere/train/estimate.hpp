// How long a run will take, from a trial on a few samples.
#pragma once

#include <algorithm>
#include <vector>

#include "legere/train/course.hpp"
#include "legere/train/saver.hpp"

namespace legere {

/// Fills in the steps and the time. It leaves the learner as it was.
inline void estimate_time(FitPlan& plan, Learner& learner, const Course& course, const RunState& state,
                          const FitOptions& options) {
  const TrainingSet& set = course.set;
  double samples_left = 0;
  for (int number = 0; number <= course.last_stage(); ++number) {
    const Stage stage = course.stage(number, state, options);
    const Index done = number < state.stage ? stage.steps : number == state.stage ? state.step() : 0;
    plan.steps += stage.steps;
    plan.steps_done += done;
    samples_left += static_cast<double>(stage.steps - done) * stage.samples() / stage.epoch_steps();
  }

  // A GPU shows its speed only on a full micro-batch.
  const Index enough = learner.device().info().on_host ? 256 : plan.batching.token_budget;
  std::vector<std::size_t> trial;
  double trial_tokens = 0;
  double all_tokens = 0;
  for (const std::size_t number : permutation(set.size(), {})) {
    all_tokens += set.origins[number].tokens;
    if (trial_tokens >= enough || std::ssize(trial) == *options.batch_size) continue;
    trial.push_back(number);
    trial_tokens += set.origins[number].tokens;
  }

  const Tensor gradients = learner.parameters().gradients();
  const Stopwatch passes;
  learner.accumulate(set, trial, 1, nn::Noise{{}, options.dropout});
  learner.device().sum_of_squares(gradients.column_range(0, 1));  // Waits for the device.
  const double token_seconds = passes.seconds() / trial_tokens;
  const Stopwatch two_sweeps;
  learner.device().zero(gradients);
  learner.device().sum_of_squares(gradients);
  const double update_seconds = 4.5 * two_sweeps.seconds();  // It reads five buffers and writes four.
  plan.seconds = samples_left * all_tokens / set.size() * token_seconds / options.ranks.count() +
                 (plan.steps - plan.steps_done) * update_seconds;
}

}  // namespace legere
