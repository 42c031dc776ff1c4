// k-fold cross-validation (Wang et al. 2021, section 4.3). Questions about one passage stay in one fold, or a
// model would be scored on text that it was trained on.
#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <string_view>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <vector>

#include "legere/core/error.hpp"
#include "legere/core/random.hpp"

namespace legere {

/// Each example's fold. The folds are of about equal size.
template <class Example>
std::vector<std::size_t> assign_folds(const std::vector<Example>& examples, int folds,
                                      std::uint64_t seed = 0) {
  std::unordered_map<std::string_view, std::size_t> passages;
  std::vector<std::vector<std::size_t>> groups;
  for (std::size_t i = 0; i < examples.size(); ++i) {
    const auto [passage, is_new] = passages.try_emplace(examples[i].context.view(), groups.size());
    if (is_new) groups.emplace_back();
    groups[passage->second].push_back(i);
  }
  require(folds >= 2 && std::cmp_less_equal(folds, groups.size()),
          "the folds must be at least 2, and no more than the ", groups.size(), " different passages, not ",
          folds);

  std::vector<std::size_t> order = permutation(groups.size(), RandomKey{seed}[3]);
  std::ranges::stable_sort(order, std::greater{}, [&](std::size_t group) { return groups[group].size(); });
  std::vector<std::size_t> sizes(folds);
  std::vector<std::size_t> fold_of(examples.size());
  for (const std::size_t group : order) {
    const auto smallest = std::ranges::min_element(sizes);
    *smallest += groups[group].size();
    for (const std::size_t i : groups[group]) fold_of[i] = smallest - sizes.begin();
  }
  return fold_of;
}

/// Calls `fit_and_predict(fold, train, held_out)` for each fold, which returns the results for `held_out`.
/// Gives those out-of-fold results in the order of `examples`.
template <class Example, class FitAndPredict>
auto cross_validate(const std::vector<Example>& examples, int folds, std::uint64_t seed,
                    const FitAndPredict& fit_and_predict) {
  const std::vector<std::size_t> fold_of = assign_folds(examples, folds, seed);
  std::invoke_result_t<FitAndPredict, int, const std::vector<Example>&, const std::vector<Example>&> results(
      examples.size());
  for (int fold = 0; fold < folds; ++fold) {
    const auto is_held_out = [&](std::size_t i) { return std::cmp_equal(fold_of[i], fold); };
    std::vector<Example> train;
    std::vector<Example> held_out;
    for (std::size_t i = 0; i < examples.size(); ++i)
      (is_held_out(i) ? held_out : train).push_back(examples[i]);
    auto own = fit_and_predict(fold, std::as_const(train), std::as_const(held_out));
    require(own.size() == held_out.size(), own.size(), " results for ", held_out.size(),
            " held-out examples");
    for (std::size_t i = 0, next = 0; i < examples.size(); ++i) {
      if (is_held_out(i)) results[i] = std::move(own[next++]);
    }
  }
  return results;
}

}  // namespace legere
