// Scores by length, domain and answerability, each with its interval.
#pragma once

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "legere/data/metrics.hpp"
#include "legere/report/markup.hpp"

namespace legere::reporting {

struct Slice {
  std::string name{};
  std::vector<std::size_t> examples{};
};

/// Up to four of about equal size, from pairs of a length and an example. Equal lengths stay together.
inline std::vector<Slice> by_quartile(std::vector<std::pair<std::size_t, std::size_t>> lengths,
                                      const char* unit) {
  std::ranges::sort(lengths);
  std::vector<Slice> slices;
  for (std::size_t quarter = 1, first = 0; first < lengths.size(); ++quarter) {
    std::size_t end = std::max(first + 1, lengths.size() * std::min<std::size_t>(quarter, 4) / 4);
    while (end < lengths.size() && lengths[end].first == lengths[end - 1].first) ++end;
    const std::size_t least = lengths[first].first;
    const std::size_t most = lengths[end - 1].first;
    slices.push_back({concat(least, least < most ? concat(" to ", most) : "", " ", unit)});
    for (; first < end; ++first) slices.back().examples.push_back(lengths[first].second);
  }
  return slices;
}

/// Of a list with a name for each example.
inline std::vector<Slice> by_name(std::span<const std::string> names) {
  std::map<std::string, std::vector<std::size_t>> groups;
  for (std::size_t i = 0; i < names.size(); ++i) groups[names[i]].push_back(i);
  std::vector<Slice> slices;
  slices.reserve(groups.size());
  for (auto& [name, examples] : groups) slices.push_back({name, std::move(examples)});
  return slices;
}

/// Each way to slice the examples, under its heading.
template <class Example>
std::vector<std::pair<std::string, std::vector<Slice>>> slicings(std::span<const Example> examples) {
  std::vector<std::pair<std::size_t, std::size_t>> passages, answers;
  std::vector<std::string> domains, kinds;
  for (std::size_t i = 0; i < examples.size(); ++i) {
    const Example& example = examples[i];
    passages.emplace_back(count_code_points(example.context), i);
    domains.push_back(example.domain.empty() ? "none given" : example.domain);
    if constexpr (std::is_same_v<Example, SpanExample>) {
      kinds.emplace_back(example.answers->empty() ? "unanswerable" : "answerable");
      if (!example.answers->empty())
        answers.emplace_back(count_code_points(example.answers->front().text), i);
    }
  }
  return {{"", by_name(std::vector<std::string>(examples.size(), "All"))},
          {"Passage length", by_quartile(passages, "characters")},
          {"Answer length", by_quartile(answers, "characters")},
          {"Domain", by_name(domains)},
          {"Answerability", by_name(kinds)}};
}

inline std::string slice_row(const Slice& slice, std::span<const Measure> measures) {
  std::string html =
      concat("<tr><td>", markup::in_html(slice.name), "</td><td>", slice.examples.size(), "</td>");
  for (const Measure& measure : measures) {
    std::vector<double> scores(slice.examples.size());
    std::ranges::transform(slice.examples, scores.begin(), [&](std::size_t i) { return measure.each[i]; });
    const auto [low, high] = detail::interval_percent(scores);
    using markup::decimals;
    html +=
        concat(R"(<td class="best">)", decimals(detail::mean_percent(scores), 1), "</td><td>",
               decimals(low, 1), " to ", decimals(high, 1), R"(</td><td><div class="bar"><i style="left:)",
               decimals(low, 1), "%;width:", decimals(high - low, 1), R"(%"></i></div></td>)");
  }
  return html + "</tr>\n";
}

template <class Example>
std::string slice_table(std::span<const Example> examples, std::span<const Measure> measures) {
  std::string html = R"(<div class="wide"><table><tr><th></th><th>Questions</th>)";
  for (const Measure& measure : measures)
    html += "<th>" + measure.name + "</th><th>95 % interval</th><th></th>";
  html += "</tr>\n";
  for (const auto& [heading, slices] : slicings(examples)) {
    if (!heading.empty() && !slices.empty()) html += R"(<tr><th colspan="8">)" + heading + "</th></tr>\n";
    for (const Slice& slice : slices) html += slice_row(slice, measures);
  }
  return html + "</table></div>\n";
}

}  // namespace legere::reporting
