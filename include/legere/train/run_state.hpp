// Where a run stands between two steps. With the weights and the optimizer's moments, this is all that it
// needs to go on: the order of the data and dropout follow from the seed, and RecAdam's anchor is the
// starting model.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "legere/train/options.hpp"

namespace legere {

struct RunState {
  int stage = 0;
  std::vector<double> losses{};  ///< Of the stage's steps so far.
  std::vector<DevScore> dev_scores{};
  std::vector<double> cycle_losses{};  ///< O2U's total for each sample.
  MicroBatching batching{};            ///< Other micro-batches would round differently.
  double seconds = 0;

  Index step() const { return std::ssize(losses); }

  /// The dev score of the model to keep, so far.
  std::optional<DevScore> kept(FitOptions::Keep keep) const {
    if (dev_scores.empty()) return std::nullopt;
    if (keep == FitOptions::Keep::last) return dev_scores.back();
    return *std::ranges::max_element(dev_scores.rbegin(), dev_scores.rend(), {}, merit);
  }

  bool out_of_patience(std::optional<int> patience) const {
    return patience && dev_scores.end() - std::ranges::max_element(dev_scores, {}, merit) > *patience;
  }

  Json to_save() const {
    Json scores = Json::array();
    for (const DevScore& score : dev_scores) scores.push_back(record(score));
    return {{"stage", stage},
            {"losses", losses},
            {"dev_scores", scores},
            {"cycle_losses", cycle_losses},
            {"token_budget", batching.token_budget},
            {"recompute", batching.recompute},
            {"seconds", seconds}};
  }

  static RunState from_saved(const Json& saved) {
    RunState state{.stage = saved.at("stage"),
                   .losses = saved.at("losses"),
                   .cycle_losses = saved.at("cycle_losses"),
                   .batching = {saved.at("token_budget"), saved.at("recompute")},
                   .seconds = saved.at("seconds")};
    for (const Json& score : saved.at("dev_scores")) {
      state.dev_scores.push_back({score.at("step"), score.at("dev_score")});
      if (score.contains("dev_loss")) state.dev_scores.back().loss = score["dev_loss"].get<double>();
    }
    return state;
  }

  static Json record(const DevScore& score) {
    Json fields{{"step", score.step}, {"dev_score", score.score}};
    if (score.loss) fields["dev_loss"] = *score.loss;
    return fields;
  }

 private:
  static double merit(const DevScore& score) { return score.loss ? -*score.loss : score.score; }
};

}  // namespace legere
