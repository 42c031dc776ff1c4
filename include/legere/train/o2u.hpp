// O2U (Huang et al. 2019), as Wang et al. 2021 use it in section 3.2, to find mislabelled samples.
//
// After an ordinary fit, the learning rate is cycled, so that the model swings between overfitting and
// underfitting. It forgets a wrong label first, so such a sample gathers the most loss. The worst are
// dropped, and training starts again from the pretrained values.
//
//     r(e) = (1 - s) r_max + s r_min,    s = (1 + e mod c) / c
//     S_i = Σ_e (loss_i(e) - mean_j loss_j(e))
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <span>
#include <vector>

#include "legere/optimizers/adam.hpp"
#include "legere/task/o2u_settings.hpp"
#include "legere/task/training_set.hpp"
#include "legere/train/stage.hpp"

namespace legere {

/// The rate throughout an epoch of the cycles, counted from 0.
inline double cyclic_rate(const O2u& o2u, Index epoch) {
  const double s = static_cast<double>(1 + epoch % o2u.cycle_epochs) / o2u.cycle_epochs;
  return (1 - s) * o2u.max_rate + s * o2u.min_rate;
}

/// The cycles go over the samples that the first fit saw, which is all unless `max_steps` cut its first
/// epoch.
inline Stage cycling(const Stage& first_fit, const O2u& o2u) {
  Stage stage{.name = "O2U cycle",
              .uses = std::vector<bool>(first_fit.uses.size()),
              .batch_size = o2u.batch_size.value_or(divide_up(first_fit.batch_size, 2)),
              .keys = RunKeys(first_fit.keys.order.bits),
              .optimizer = AnyOptimizer::of(Adam{}),
              .peak_rate = o2u.max_rate};
  std::vector<std::size_t> seen = first_fit.order(0);
  seen.resize(std::min(std::ssize(seen), first_fit.steps * first_fit.batch_size));
  for (const std::size_t number : seen) stage.uses[number] = true;
  const Index epoch_steps = stage.epoch_steps();
  stage.steps = epoch_steps * o2u.cycle_epochs * o2u.cycles;
  stage.rate = [o2u, epoch_steps](Index done) { return cyclic_rate(o2u, done / epoch_steps); };
  return stage;
}

struct Denoised {
  std::vector<Suspect> suspects{};  ///< The most suspect first, without their ids.
  std::vector<bool> keeps{};        ///< For each sample of the set.
};

/// `totals` has each sample's loss summed over the epochs, and `cycled` says which took part.
inline Denoised denoise(std::span<const SampleOrigin> origins, const std::vector<bool>& cycled,
                        std::span<const double> totals, const O2u& o2u) {
  std::vector<std::size_t> ranked;
  for (std::size_t number = 0; number < origins.size(); ++number) {
    if (cycled[number]) ranked.push_back(number);
  }
  std::ranges::stable_sort(ranked, std::greater{}, [&](std::size_t number) { return totals[number]; });
  const double mean = std::accumulate(totals.begin(), totals.end(), 0.0) / ranked.size();

  const bool any = o2u.candidates == O2u::Candidates::all;
  const auto is_candidate = [&](std::size_t number) {
    return any || (origins[number].gold && origins[number].windows > 1);
  };
  std::map<std::size_t, Index> candidates_left;  // By example.
  for (const std::size_t number : ranked)
    candidates_left[origins[number].example] += is_candidate(number) ? 1 : 0;
  const Index candidates = std::ranges::count_if(ranked, is_candidate);
  Index to_drop = candidates - static_cast<Index>(std::floor((1 - o2u.drop) * candidates + 1e-9));

  Denoised result{.keeps = std::vector<bool>(origins.size(), true)};
  for (const std::size_t number : ranked) {
    const SampleOrigin& origin = origins[number];
    const bool dropped =
        to_drop > 0 && is_candidate(number) && (any || --candidates_left[origin.example] > 0);
    to_drop -= dropped ? 1 : 0;
    result.keeps[number] = !dropped;
    result.suspects.push_back(
        {"", origin.example, origin.option, origin.window, origin.gold, totals[number] - mean, dropped});
  }
  return result;
}

}  // namespace legere
