// Whether one system really beats another on the same questions, or the difference is noise.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <span>
#include <vector>

#include "legere/core/random.hpp"
#include "legere/data/metrics.hpp"

namespace legere {

/// The two-sided p of a paired randomisation test: if the systems were alike, each question's difference
/// could as well have the other sign. On scores of 0 and 1 it estimates McNemar's exact test. Its error is
/// below 0.004.
inline double paired_test(std::span<const double> one, std::span<const double> other) {
  require(one.size() == other.size(), "cannot pair ", one.size(), " scores with ", other.size());
  std::vector<double> differences;
  for (std::size_t i = 0; i < one.size(); ++i) {
    if (one[i] != other[i]) differences.push_back(one[i] - other[i]);
  }
  const double observed = std::abs(std::accumulate(differences.begin(), differences.end(), 0.0));
  constexpr int rounds = 20'000;
  int as_large = 1;  // The observed signs are one of the possible ones.
  for (int round = 1; round < rounds; ++round) {
    double sum = 0;
    std::uint64_t signs = 0;
    for (std::size_t i = 0; i < differences.size(); ++i, signs >>= 1U) {
      if (i % 64 == 0) signs = RandomKey{}[round][i].bits;
      sum += differences[i] * (static_cast<double>(signs & 1U) * 2 - 1);
    }
    as_large += std::abs(sum) >= observed - 1e-9 ? 1 : 0;
  }
  return static_cast<double>(as_large) / rounds;
}

/// One measure over runs that differ only in their seed.
struct SeedAverage {
  Measure mean{};  ///< Of each question's mean score.
  std::size_t seeds = 0;
  double deviation = 0;  ///< The standard deviation of the runs' values; 0 for one run.

  static SeedAverage of(std::span<const Measure> runs) {
    require(!runs.empty(), "there are no runs to average");
    std::vector<double> each(runs.front().each.size());
    for (const Measure& run : runs) {
      require(run.each.size() == each.size(), "the runs were scored on different questions");
      for (std::size_t i = 0; i < each.size(); ++i) each[i] += run.each[i] / runs.size();
    }
    SeedAverage average{{runs.front().name, detail::mean_percent(each), detail::interval_percent(each), each},
                        runs.size()};
    for (const Measure& run : runs) average.deviation += std::pow(run.value - average.mean.value, 2);
    average.deviation = runs.size() > 1 ? std::sqrt(average.deviation / (runs.size() - 1)) : 0;
    return average;
  }
};

struct Difference {
  double points = 0;
  double p = 1;
  /// Other questions could undo it (p is 0.05 or more), or other seeds could (it is within two standard
  /// errors).
  bool is_noise = true;
};

inline Difference compare(const SeedAverage& system, const SeedAverage& baseline) {
  const double points = system.mean.value - baseline.mean.value;
  const double p = paired_test(system.mean.each, baseline.mean.each);
  const auto variance = [](const SeedAverage& average) {
    return average.deviation * average.deviation / average.seeds;
  };
  return {points, p, p >= 0.05 || std::abs(points) <= 2 * std::sqrt(variance(system) + variance(baseline))};
}

}  // namespace legere
