#include "legere/data/comparison.hpp"

#include <numbers>

#include "support/catch.hpp"

namespace legere::test {
namespace {

/// `wins` questions that only the first system gets right, `losses` that only the second does, and 100 ties.
std::pair<Measure, Measure> two_systems(int wins, int losses) {
  Measure one{.each = std::vector<double>(100, 1)};
  Measure other = one;
  for (int i = 0; i < wins + losses; ++i) {
    one.each.push_back(i < wins ? 1 : 0);
    other.each.push_back(i < wins ? 0 : 1);
  }
  for (Measure* measure : {&one, &other}) measure->value = detail::mean_percent(measure->each);
  return {one, other};
}

}  // namespace

TEST_CASE("on right and wrong answers the paired test is McNemar's exact test") {
  for (const auto& [wins, losses] : {std::pair{0, 0}, {4, 0}, {9, 1}, {12, 20}, {90, 60}}) {
    const int n = wins + losses;
    double tail = 0;
    for (int k = 0; k <= std::min(wins, losses); ++k)
      tail +=
          std::exp(std::lgamma(n + 1) - std::lgamma(k + 1) - std::lgamma(n - k + 1) - n * std::numbers::ln2);
    const auto [one, other] = two_systems(wins, losses);
    CHECK_THAT(paired_test(one.each, other.each), WithinAbs(std::min(1.0, 2 * tail), 0.008));
  }
}

TEST_CASE("a difference is noise if other questions, or other seeds, could undo it") {
  const auto of = [](const std::vector<Measure>& runs) { return SeedAverage::of(runs); };
  const auto [few, few_baseline] = two_systems(4, 0);
  CHECK(compare(of({few}), of({few_baseline})).is_noise);
  const auto [many, baseline] = two_systems(25, 0);
  const Difference clear = compare(of({many, many}), of({baseline, baseline}));
  CHECK_FALSE(clear.is_noise);
  CHECK_THAT(clear.points, WithinAbs(20, 1e-9));
  const Difference one_lucky_seed = compare(of({many, baseline}), of({baseline, baseline}));
  CHECK(one_lucky_seed.p < 0.001);
  CHECK(one_lucky_seed.is_noise);
}

}  // namespace legere::test
