// Calibration, and the ensembles' rules, on made-up answers.
#include "legere/core/random.hpp"
#include "legere/pipeline/calibrate.hpp"
#include "legere/pipeline/combine.hpp"
#include "legere/text/sentences.hpp"
#include "support/catch.hpp"

namespace legere::test {
namespace {

struct MadeUp {
  std::vector<SpanExample> examples;
  std::vector<Answer> answers;

  /// Each gold answer is drawn with the chance that `truth` gives it.
  MadeUp(std::size_t count, const Calibration& truth, bool may_abstain, RandomKey key) {
    for (std::size_t i = 0; i < count; ++i) {
      Answer& answer = answers.emplace_back();
      answer.no_answer_score = may_abstain ? 6 * key[i][9].normal() : -50;
      for (std::size_t span = 0; span < 4; ++span)
        answer.spans.push_back({.text = concat("w", span), .score = 6 * key[i][span].normal()});
      std::ranges::sort(answer.spans, std::greater{}, &Candidate::score);
      truth.apply(answer, may_abstain);
      double draw = key[i][8].uniform() - answer.no_answer_confidence;
      std::vector<GoldAnswer> gold(draw < 0 ? 0 : 1, {"elsewhere"});
      for (const Candidate& span : answer.spans) {
        if (draw >= 0 && draw < span.confidence) gold = {{span.text}};
        draw -= span.confidence;
      }
      examples.push_back({.answers = gold});
    }
  }

  SpanMetrics under(const Calibration& calibration, bool may_abstain) const {
    std::vector<std::string> texts;
    std::vector<double> confidences;
    for (Answer answer : answers) {
      calibration.apply(answer, may_abstain);
      texts.push_back(answer.text);
      confidences.push_back(answer.confidence);
    }
    SpanMetrics metrics = score(examples, texts);
    metrics.calibration_error = calibration_error(confidences, metrics.exact_each);
    return metrics;
  }
};

/// A member that lists one-letter spans of "abc" with these confidences, and may abstain with the fourth.
Answer member(std::array<double, 4> confidences) {
  Answer answer;
  for (std::size_t i = 0; i < 3; ++i)
    if (confidences[i] > 0)
      answer.spans.push_back({std::string(1, "abc"[i]), i, i + 1, {i, i + 1}, 0, confidences[i]});
  std::ranges::sort(answer.spans, std::greater{}, &Candidate::confidence);
  answer.no_answer_confidence = confidences[3];
  static_cast<Candidate&>(answer) =
      confidences[3] > answer.spans[0].confidence ? Candidate{.confidence = confidences[3]} : answer.spans[0];
  return answer;
}

}  // namespace

TEST_CASE("the calibration error is the weighted gap of each bin") {
  CHECK_THAT(calibration_error(std::array{1.0, 0.9, 0.25, 0.25}, std::array{1.0, 0.0, 1.0, 0.0}),
             WithinAbs(0.5 * (0.95 - 0.5) + 0.5 * (0.5 - 0.25), 1e-12));
}

TEST_CASE("calibration finds the temperature and the ceiling that made the data, and holds on other data") {
  const Calibration truth{.temperature = 3, .ceiling = 0.7};
  const MadeUp dev(2000, truth, false, RandomKey{1});
  const MadeUp held_out(2000, truth, false, RandomKey{2});
  const Calibration fitted = fit_calibration(dev.examples, dev.answers, false);
  CHECK_THAT(fitted.temperature, WithinAbs(3, 0.7));
  CHECK_THAT(fitted.ceiling, WithinAbs(0.7, 0.07));
  CHECK(fitted.threshold == 0);
  CHECK(held_out.under({}, false).calibration_error > 0.25);
  CHECK(held_out.under(fitted, false).calibration_error < 0.04);
}

TEST_CASE("where the model may not abstain, a score for no answer that means nothing is discounted") {
  MadeUp dev(1000, {.temperature = 3}, false, RandomKey{3});
  for (std::size_t i = 0; i < dev.answers.size(); ++i)
    dev.answers[i].no_answer_score = 8 + 6 * RandomKey{4}[i].normal();
  const Calibration fitted = fit_calibration(dev.examples, dev.answers, false);
  CHECK(fitted.discount > 8);
  CHECK(dev.under(fitted, false).calibration_error < 0.05);
}

TEST_CASE("the fitted threshold has the best F1 of any") {
  for (std::uint64_t seed = 0; seed < 5; ++seed) {
    const MadeUp dev(40, {.temperature = 2, .threshold = 3.0 * seed - 6}, true, RandomKey{seed});
    double best = 0;
    for (const Answer& answer : dev.answers) {
      for (const double side : {-1e-9, 1e-9})
        best = std::max(
            best, dev.under({.threshold = answer.no_answer_score - answer.spans[0].score + side}, true).f1);
    }
    CHECK_THAT(dev.under(fit_calibration(dev.examples, dev.answers, true), true).f1, WithinAbs(best, 1e-9));
    CHECK(fit_calibration(dev.examples, dev.answers, false).threshold == 0);
  }
}

TEST_CASE("the three rules for span ensembles each choose their own answer, in any order of the members") {
  std::vector members{member({0.6, 0.39, 0, 0}), member({0, 0.3, 0.35, 0}), member({0, 0.3, 0.35, 0})};
  for (int turn = 0; turn < 3; ++turn) {
    CHECK(combine({}, members, Average::most_confident).text == "a");
    CHECK(combine({}, members, Average::probabilities).text == "b");
    CHECK_THAT(combine({}, members, Average::probabilities).confidence, WithinAbs(0.33, 1e-12));
    CHECK(combine({}, members, Average::votes).text == "c");
    std::ranges::rotate(members, members.begin() + 1);
  }
  const std::vector doubters{member({0.5, 0, 0, 0.4}), member({0, 0.5, 0, 0.4})};
  CHECK_FALSE(combine({}, doubters, Average::probabilities).found());
  CHECK(combine({}, doubters, Average::votes).text == "a");
  CHECK_THROWS_WITH(combine(SpanExample{}, members, Average::logits),
                    "an ensemble for span cannot go by logits");
}

TEST_CASE(
    "sentences end at stops and line breaks, but not in numbers, after titles or before small letters") {
  const auto split = [](std::string_view text) {
    std::string joined;
    for (const auto [begin, end] : split_sentences(text))
      joined += concat(text.substr(begin, end - begin), "|");
    return joined;
  };
  CHECK(split(" Dr. J. Ng paid 3.50, e.g. in coins. \"Why?\" She left!  ") ==
        "Dr. J. Ng paid 3.50, e.g. in coins.|\"Why?\"|She left!|");
  CHECK(split("Title\r\nA wrapped\r\nline\r\n\r\nitem") == "Title|A wrapped\r\nline|item|");
  CHECK(split("高い。「本当？」はい") == "高い。|「本当？」|はい|");
  CHECK(split(" \n").empty());
}

}  // namespace legere::test
