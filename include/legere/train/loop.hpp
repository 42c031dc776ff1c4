// The training loop: stages of shuffled epochs of batches, one update each.
//
// Each rank takes a share of a batch, and one sum of the flat gradient gives all of them the same update. The
// weights change only after that, so a step that is interrupted is simply abandoned.
#pragma once

#include <algorithm>
#include <iomanip>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "legere/train/chance.hpp"
#include "legere/train/course.hpp"
#include "legere/train/saver.hpp"

namespace legere {

class Trainer {
 public:
  /// The learner has its starting values. `folder` may be null; if it holds a save, `state` is that save's.
  Trainer(Learner& learner, const Course& course, const FitOptions& options, RunFolder* folder,
          RunState state)
      : learner_(&learner),
        course_(&course),
        options_(&options),
        folder_(folder),
        saver_(folder, learner, options),
        state_(std::move(state)),
        seconds_before_(state_.seconds) {}

  /// Leaves the learner with the values to keep.
  RunState run() {
    bool resuming = folder_ != nullptr && !folder_->saved().is_null();
    for (;; ++state_.stage) {
      run_stage(course_->stage(state_.stage, state_, *options_), std::exchange(resuming, false));
      if (state_.stage == course_->last_stage()) break;
      if (course_->is_cycle(state_.stage)) learner_->return_to_start();  // These values have seen the noise.
      state_.losses.clear();
    }
    const std::optional<DevScore> kept = state_.kept(options_->keep);
    if (kept && kept->step < state_.step()) saver_.return_to_best(kept->step);
    return timed_state();
  }

 private:
  struct Step {
    std::vector<double> losses;  ///< Of the batch's samples.
    double by_chance = 0;
    bool save = false;
  };

  const Ranks& ranks() const { return options_->ranks; }

  const RunState& timed_state() {
    state_.seconds = seconds_before_ + sitting_.seconds();
    return state_;
  }

  void run_stage(const Stage& stage, bool resuming) {
    const Updater updater(*learner_, stage.optimizer, options_->clip_norm);
    if (resuming) saver_.restore(state_, updater);
    if (course_->is_cycle(state_.stage)) state_.cycle_losses.resize(course_->set.size());
    try {
      take_steps(stage, updater);
    } catch (const Interrupted&) {
      if (folder_ == nullptr) throw;
      saver_.save(timed_state(), updater);
      throw Interrupted(concat("interrupted, and saved after step ", state_.step(), " of ", stage.steps, " (",
                               stage.name, "); the same command goes on from there"));
    }
  }

  void take_steps(const Stage& stage, const Updater& updater) {
    const bool is_last = state_.stage == course_->last_stage();
    const Index epoch_steps = stage.epoch_steps();
    const Index dev_every = options_->dev_every.value_or(epoch_steps);
    ChanceWatch watch(stage.steps);
    std::vector<std::size_t> order;
    tell(stage, "");
    for (bool save = false;;) {
      const Index done = state_.step();
      const Index scored = state_.dev_scores.empty() ? 0 : state_.dev_scores.back().step;
      if (is_last && course_->score_dev && done > scored && (done % dev_every == 0 || done == stage.steps))
        score_dev(done == stage.steps);
      if (done >= stage.steps || state_.out_of_patience(options_->patience)) return;
      if (save) saver_.save(timed_state(), updater);

      if (order.empty() || done % epoch_steps == 0) order = stage.order(done / epoch_steps);
      const auto rest = std::span(order).subspan(done % epoch_steps * stage.batch_size);
      const Step step = take_step(stage, updater, rest.first(std::min(std::ssize(rest), stage.batch_size)));
      save = step.save;
      const auto warning = watch.observe(done + 1, state_.losses.back(), step.by_chance / step.losses.size());
      if (is_last && warning) warn(*warning);
    }
  }

  std::span<const std::size_t> own_share(const TrainingSet& set, std::span<const std::size_t> numbers) const {
    return ranks().share(numbers, [&](std::size_t number) { return set.origins[number].tokens; });
  }

  Step accumulate(const Stage& stage, std::span<const std::size_t> batch) {
    Step step;
    for (const Json& part : ranks().together([&] {
           options_->stop_if_asked();  // A rank's share may be empty.
           const nn::Noise noise{stage.keys.dropout[state_.step()], options_->dropout};
           const BatchLosses own =
               learner_->accumulate(course_->set, own_share(course_->set, batch), 1.0 / batch.size(), noise);
           return Json::array({own.each, own.by_chance, saver_.is_due(state_.step() + 1)});
         })) {
      for (const Json& loss : part[0]) step.losses.push_back(loss);
      step.by_chance += part[1].get<double>();
      step.save = step.save || part[2].get<bool>();
    }
    ranks().sum(learner_->device(), learner_->parameters().gradients());
    return step;
  }

  Step take_step(const Stage& stage, const Updater& updater, std::span<const std::size_t> batch) {
    const Stopwatch stopwatch;
    Step step = accumulate(stage, batch);
    const double rate = stage.rate(state_.step());
    const double norm = updater.step({.step = state_.step() + 1,
                                      .total_steps = stage.steps,
                                      .learning_rate = rate,
                                      .peak_learning_rate = stage.peak_rate});
    state_.losses.push_back(std::accumulate(step.losses.begin(), step.losses.end(), 0.0) / batch.size());
    Index tokens = 0;
    for (std::size_t i = 0; i < batch.size(); ++i) {
      tokens += course_->set.origins[batch[i]].tokens;
      if (course_->is_cycle(state_.stage)) state_.cycle_losses[batch[i]] += step.losses[i];
    }

    log({{"stage", stage.name},
         {"step", state_.step()},
         {"loss", state_.losses.back()},
         {"learning_rate", rate},
         {"gradient_norm", norm},
         {"tokens", tokens},
         {"seconds", timed_state().seconds}});
    // One batch's loss is too noisy to watch.
    const auto recent = std::span(state_.losses).last(std::min<Index>(state_.step(), 20));
    tell(stage,
         concat("loss ", std::fixed, std::setprecision(4),
                std::reduce(recent.begin(), recent.end()) / recent.size(), ", rate ", std::scientific,
                std::setprecision(1), rate, ", ", std::lround(tokens / stopwatch.seconds()), " tokens/s"));
    return step;
  }

  void score_dev(bool at_end) {
    DevScore score{state_.step(), course_->score_dev(*learner_, state_.step())};
    if (const std::optional<TrainingSet>& set = course_->dev_set) {
      const std::vector<std::size_t> all = set->all_numbers();
      score.loss = 0;
      for (const Json& part :
           ranks().together([&] { return learner_->total_loss(*set, own_share(*set, all)); }))
        *score.loss += part.get<double>() / all.size();
    }
    state_.dev_scores.push_back(score);
    if (!at_end && options_->keep != FitOptions::Keep::last &&
        state_.kept(options_->keep)->step == score.step)
      saver_.keep_as_best(score.step);
    log(RunState::record(score));
    if (options_->on_dev_score) options_->on_dev_score(score);
  }

  void tell(const Stage& stage, const std::string& detail) const {
    if (!options_->on_progress) return;
    options_->on_progress({.stage = stage.name,
                           .done = state_.losses.size(),
                           .total = static_cast<std::uint64_t>(stage.steps),
                           .detail = detail});
  }

  void warn(const std::string& warning) const {
    log({{"step", state_.step()}, {"warning", warning}});
    if (options_->on_warning) options_->on_warning(warning);
  }

  void log(const Json& line) const {
    if (folder_ != nullptr) ranks().on_first([&] { folder_->log(line); });
  }

  Learner* learner_;
  const Course* course_;
  const FitOptions* options_;
  RunFolder* folder_;
  Saver saver_;
  RunState state_;
  double seconds_before_;
  Stopwatch sitting_;
};

}  // namespace legere
