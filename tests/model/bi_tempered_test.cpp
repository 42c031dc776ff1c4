// The values in the first three cases are the test values of the authors' implementation (Amid et al. 2019).
#include "tiny_models.hpp"

namespace legere::test {
namespace {

using Three = std::array<double, 3>;
constexpr std::array<Three, 3> activations{{{-0.5, 0.1, 2}, {0.1, 1.5, -5}, {4, -3, -6}}};

double divergence(const BiTempered& loss, const Three& logits, const Three& labels) {
  Three gradient{};
  return loss.divergence(logits, labels, gradient);
}

std::vector<double> tempered_softmax(const BiTempered& loss, std::span<const double> logits) {
  std::vector<double> p = loss.log_probabilities(logits);
  for (double& value : p) value = std::exp(value);
  return p;
}

}  // namespace

TEST_CASE("the bi-tempered loss has the published values, with the authors' search and with the exact one") {
  const bool exact = GENERATE(false, true);
  const auto searching = [&](int iterations) { return exact ? std::nullopt : std::optional(iterations); };
  const std::array<Three, 3> labels{{{0.2, 0.3, 0.5}, {0.6, 0.3, 0.1}, {0.2, 0.8, 0}}};
  for (std::size_t i = 0; i < 3; ++i) {
    CHECK_THAT(divergence({0.5, 1.5, 0, searching(5)}, activations[i], labels[i]),
               WithinAbs((Three{0.02301914, 0.18972909, 0.93874922}[i]), 1e-5));
    CHECK_THAT(divergence({0.5, 0.8, 0, searching(20)}, activations[i], labels[i]),
               WithinAbs((Three{0.21646356, 0.41836615, 1.33997854}[i]), 1e-5));
    Three gradient{};
    CHECK_THAT((BiTempered{0.5, 1.5, 0.1, searching(5)}.evaluate(activations[i], i, gradient)),
               WithinAbs((Three{0.76652711, 0.08627685, 1.35443510}[i]), 1e-5));
    const double apart = 0.1 * (i + 1);
    CHECK_THAT(divergence({1 - apart, 1 + apart, 0, searching(5)}, activations[0], {0.2, 0.5, 0.3}),
               WithinAbs((Three{0.45677936, 0.34298314, 0.26295574}[i]), 1e-5));
  }
}

TEST_CASE("at temperatures of 1 the bi-tempered loss is the Kullback-Leibler divergence") {
  const BiTempered plain{1, 1, 0};
  const double kl = divergence(plain, activations[0], {0.2, 0.5, 0.3});
  CHECK_THAT(kl, WithinAbs(0.628705, 1e-5));
  CHECK_THAT(kl - 0.2 * std::log(0.2) - 0.5 * std::log(0.5) - 0.3 * std::log(0.3),
             WithinAbs(1.6583576, 1e-5));
  std::array<double, 2> gradient{};
  for (const std::size_t label : {0, 1})
    CHECK_THAT(plain.evaluate(std::array{0.0, 0.0}, label, gradient), WithinAbs(0.69314718, 1e-5));
  CHECK_THAT(plain.evaluate(std::array{0.0, 2000.0}, 0, gradient), WithinAbs(2000, 1e-9));
  CHECK_THAT(gradient[1], WithinAbs(1, 1e-9));
}

TEST_CASE("the tempered softmax and sigmoid have the published values after five iterations") {
  const BiTempered five{.t2 = 4, .iterations = 5};
  const std::array<Three, 3> expected{{{0.3205458, 0.32714278, 0.3523402},
                                       {0.3430056, 0.36491093, 0.29220778},
                                       {0.41369352, 0.30534995, 0.28299212}}};
  for (std::size_t i = 0; i < 3; ++i) {
    CHECK(largest_difference(tempered_softmax(five, activations[i]), expected[i]) < 1e-5);
    CHECK_THAT(tempered_softmax(five, std::array{0.0, 3.0 * i})[1],
               WithinAbs((Three{0.5, 0.58516014, 0.6421035}[i]), 1e-5));
  }
  CHECK(largest_difference(tempered_softmax({.t2 = 4}, activations[2]),
                           Three{0.41235244, 0.30495036, 0.28269720}) < 1e-7);
}

TEST_CASE("the binary bi-tempered loss at the paper's settings has the values worked from its formulas") {
  struct Row {
    double x, p;
    std::array<double, 2> loss, slope;
  };
  std::array<double, 2> gradient{};
  for (const Row& row : {Row{-8, 0.0396748, {0.0259721, 2.2001444}, {-0.0091196, -0.1300589}},
                         Row{-2, 0.2199516, {0.0431089, 0.9710459}, {0.0555122, -0.3147188}},
                         Row{0, 0.5, {0.3360651, 0.3360651}, {0.2639016, -0.2639016}},
                         Row{3, 0.8502877, {1.2640389, 0.0090451}, {0.2704089, -0.0179167}}}) {
    CHECK_THAT(tempered_softmax({}, std::array{0.0, row.x})[1], WithinAbs(row.p, 1e-7));
    for (const std::size_t label : {0, 1}) {
      CHECK_THAT(BiTempered{}.evaluate(std::array{0.0, row.x}, label, gradient),
                 WithinAbs(row.loss[label], 1e-7));
      CHECK_THAT(gradient[1], WithinAbs(row.slope[label], 1e-7));
    }
  }
  BiTempered{}.evaluate(std::array{0.0, 4.21637}, 1, gradient);  // Where the smoothed label is met.
  CHECK_THAT(gradient[1], WithinAbs(0, 1e-7));
}

TEST_CASE("for any logits the tempered softmax sums to 1, and the loss has its gradient") {
  for (std::uint64_t trial = 0; trial < 200; ++trial) {
    const RandomKey key{trial};
    const BiTempered loss{.t1 = 0.5 + 0.4 * key[0].uniform(),
                          .t2 = std::array{0.7, 0.95, 1.0, 1.5, 3.0}[trial % 5]};
    std::vector<double> logits(2 + key[1].bits % 30);
    for (std::size_t i = 0; i < logits.size(); ++i)
      logits[i] = key[2][i].normal() * std::pow(10.0, static_cast<double>(trial % 3) - 1);
    const std::vector<double> p = tempered_softmax(loss, logits);
    CHECK_THAT(std::accumulate(p.begin(), p.end(), 0.0), WithinAbs(1, 1e-12));

    std::vector<double> gradient(logits.size());
    const auto moved = [&](double by) {
      std::vector<double> at = logits;
      at[1] += by;
      return loss.evaluate(at, 0, gradient);
    };
    const double measured = (moved(1e-6) - moved(-1e-6)) / 2e-6;
    moved(0);
    CHECK_THAT(gradient[1], WithinAbs(measured, 1e-6));
  }
  CHECK_THROWS_WITH((BiTempered{.t1 = 1, .t2 = 0.5}.check()), ContainsSubstring("t1 must be below 1"));
}

}  // namespace legere::test
