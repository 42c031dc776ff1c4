// One HTML page on a run, on a set of predictions, or on both. It has no script and loads nothing, and its
// content security policy would forbid both.
#pragma once

#include <algorithm>
#include <array>
#include <filesystem>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "legere/pipeline/engine.hpp"
#include "legere/report/curves.hpp"
#include "legere/report/misses.hpp"
#include "legere/report/slices.hpp"

namespace legere {

class Report {
 public:
  /// The page lists at most `listed` misses of each cause, the most confident first.
  explicit Report(std::string title, std::size_t listed = 100) : title_(std::move(title)), listed_(listed) {}

  /// The curves of a folder that `fit` wrote, or is writing.
  void add_run(const std::filesystem::path& folder) {
    body_ += "<h2>Training: " + markup::in_html(folder.string()) + "</h2>\n";
    for (const Chart& chart : reporting::run_charts(folder)) body_ += chart.svg();
  }

  /// Once. Without the pipeline's `survey`, only an answer that is not in its passage counts as out of reach.
  template <class Example, class Result>
  void add_predictions(const std::vector<Example>& examples, const std::vector<Result>& results,
                       std::span<const Survey> survey = {}) {
    require(survey.empty() || survey.size() == examples.size(), survey.size(), " surveys for ",
            examples.size(), " examples");
    using TaskType = std::conditional_t<std::is_same_v<Example, SpanExample>, SpanTask, ClozeTask>;
    const std::vector<Measure> measures = Engine<TaskType>::score(examples, results).measures();
    const std::vector<double>& right = measures.front().each;
    std::vector<double> confidences;
    std::vector<Miss> misses;
    for (std::size_t i = 0; i < examples.size(); ++i) {
      reporting::Verdict verdict = reporting::verdict_of(examples[i], results[i]);
      confidences.push_back(verdict.confidence);
      if (right[i] == 1) continue;
      const bool within_reach = survey.empty() || survey[i].best_exact == 1;
      misses.push_back({i, examples[i].id, reporting::cause_of(examples[i], results[i], within_reach),
                        std::move(verdict)});
    }
    body_ += "<h2>Scores</h2>\n" + reporting::slice_table(std::span(examples), measures) +
             "<h2>Confidence</h2>\n" + reporting::precision_against_coverage(confidences, right).svg() +
             "<p>Calibration error: " + markup::decimals(calibration_error(confidences, right), 3) + "</p>\n";
    add_misses(std::move(misses),
               [&](std::size_t i) { return reporting::evidence(examples[i], results[i]); });
  }

  std::string html() const {
    std::string filters;
    for (std::size_t cause = 0; cause < reporting::cause_names.size(); ++cause)
      filters += concat("#only-", cause, ":checked ~ article:not(.cause-", cause, ") { display: none }\n");
    const std::string title = markup::in_html(title_);
    return concat(head, filters, "</style>\n<title>", title, "</title>\n<h1>", title, "</h1>\n", body_,
                  "</html>\n");
  }

  /// Every miss. The byte order mark tells spreadsheets that it is UTF-8.
  std::string csv() const { return "\xEF\xBB\xBFid,cause,confidence,question,gold,predicted\n" + rows_; }

 private:
  struct Miss {
    std::size_t example;
    std::string id;
    reporting::Cause cause;
    reporting::Verdict verdict;
  };

  void add_misses(std::vector<Miss> misses, const std::function<std::string(std::size_t example)>& evidence) {
    using namespace markup;
    std::ranges::stable_sort(misses, std::greater{},
                             [](const Miss& miss) { return miss.verdict.confidence; });
    std::array<std::size_t, reporting::cause_names.size()> counts{};
    std::string articles;
    for (const auto& [example, id, cause, verdict] : misses) {
      const auto number = static_cast<std::size_t>(cause);
      const char* name = reporting::cause_names.at(number);
      rows_ +=
          concat(in_csv(id), ",", name, ",", decimals(verdict.confidence, 4), ",", in_csv(verdict.question),
                 ",", in_csv(verdict.gold), ",", in_csv(verdict.predicted), "\n");
      if (++counts.at(number) > listed_) continue;
      articles +=
          concat(R"(<article class="cause-)", number, R"("><header><b>)", name, "</b> · confidence ",
                 decimals(verdict.confidence, 2), " · ", in_html(id), "</header><p>",
                 reporting::excerpt(verdict.question, true, true), "</p>", evidence(example), "</article>\n");
    }
    const auto filter = [](const std::string& id, const char* name, std::size_t count, const char* state) {
      return concat(R"(<input type="radio" name="cause" id=")", id, '"', state, R"(><label for=")", id,
                    R"(">)", name, " (", count, ")</label>\n");
    };
    body_ += concat(
        R"(<h2>Misses</h2><p><mark class="gold">Gold</mark> and <mark class="predicted">predicted</mark>; )",
        "up to ", listed_, " of each cause, the most confident first.</p>\n",
        filter("all", "all", misses.size(), " checked"));
    for (std::size_t cause = 0; cause < counts.size(); ++cause) {
      if (counts.at(cause) > 0)
        body_ += filter(concat("only-", cause), reporting::cause_names.at(cause), counts.at(cause), "");
    }
    body_ += articles;
  }

  static constexpr const char* head = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white; max-width: 62rem;
       margin: 1.5rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.5rem }
h2 { font-size: 1.15rem; margin-top: 1.8rem; border-bottom: 1px solid #ddd }
svg { max-width: 100%; vertical-align: top }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: .1rem .6rem; text-align: right; vertical-align: top; white-space: nowrap }
td:first-child, th:first-child { text-align: left; white-space: normal; min-width: 15rem }
article td { border-top: 1px solid #eee }
.best { font-weight: 600 }
.bar { position: relative; width: 6rem; height: .5rem; margin-top: .5rem; background: #eee }
.bar i { position: absolute; height: 100%; min-width: 2px; background: #0072b2 }
label { margin-right: 1rem; cursor: pointer }
article { border: 1px solid #ddd; border-radius: 6px; margin: .8rem 0; padding: .6rem .9rem }
article header, .cut { color: #666 }
article p { margin: .3rem 0 }
blockquote { margin: .4rem 0; padding-left: .8rem; border-left: 3px solid #ddd; unicode-bidi: plaintext }
mark { background: none; color: inherit }
mark.gold { background: #bfebd3 }
mark.predicted { text-decoration: underline 3px #d55e00; text-decoration-skip-ink: none }
)";

  std::string title_;
  std::size_t listed_;
  std::string body_;
  std::string rows_;
};

}  // namespace legere
