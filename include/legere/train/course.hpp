// What a run is to learn from, and the stages that this gives.
#pragma once

#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "legere/train/learner.hpp"
#include "legere/train/memory_plan.hpp"
#include "legere/train/o2u.hpp"
#include "legere/train/run_state.hpp"

namespace legere {

struct Course {
  TrainingSet set{};
  AnyOptimizer optimizer{};
  std::optional<O2u> o2u{};
  std::function<double(const Learner&, Index step)> score_dev{};  ///< If there is a dev set.
  std::optional<TrainingSet> dev_set{};                           ///< If its loss is wanted too.

  /// O2U's first fit is stage 0, its cycles are stage 1, and the fit that gives the result is the last.
  int last_stage() const { return o2u ? 2 : 0; }
  bool is_cycle(int stage) const { return o2u && stage == 1; }

  /// Until the cycles are done, the last stage is taken to drop nothing.
  Stage stage(int number, const RunState& state, const FitOptions& options) const {
    const std::vector<bool> all(set.size(), true);
    if (is_cycle(number)) return cycling(stage(0, state, options), *o2u);
    if (number < last_stage()) return fitting("O2U first fit", all, optimizer, options);
    return fitting("training", o2u && state.stage == number ? denoised(state, options).keeps : all, optimizer,
                   options);
  }

  MemoryNeeds memory_needs(const FitOptions& options) const {
    // A dev score is taken on packed weights, exactly as a prediction is later.
    const bool best_in_memory =
        score_dev && options.keep != FitOptions::Keep::last && options.folder.path.empty();
    require(set.size() > 0, "there is nothing to train on");
    const Index costliest = std::ranges::max(set.origins, {}, &SampleOrigin::tokens).tokens;
    return {4 + (optimizer.anchored ? 1 : 0) + (score_dev ? 1 : 0) + (best_in_memory ? 1 : 0),
            std::max(set.longest_sequence, dev_set ? dev_set->longest_sequence : 0),
            costliest * std::max(*options.batch_size, o2u ? o2u->batch_size.value_or(1) : 1),
            set.most_copies > 0 ? set.most_copies + 1 : 0};
  }

  /// Of a run that has ended.
  FitReport report(const RunState& state, const FitOptions& options) const {
    return {.samples = set.size(),
            .losses = state.losses,
            .dev_scores = state.dev_scores,
            .unreachable = set.unreachable,
            .kept = state.kept(options.keep),
            .stopped_early = state.step() < stage(last_stage(), state, options).steps,
            .suspects = o2u ? denoised(state, options).suspects : std::vector<Suspect>{},
            .seconds = state.seconds};
  }

 private:
  Denoised denoised(const RunState& state, const FitOptions& options) const {
    return denoise(set.origins, stage(1, state, options).uses, state.cycle_losses, *o2u);
  }
};

}  // namespace legere
