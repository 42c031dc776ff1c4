// A report's charts: of a run's log, and of how far confidence can be trusted.
#pragma once

#include <algorithm>
#include <filesystem>
#include <map>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "legere/data/records.hpp"
#include "legere/report/chart.hpp"
#include "legere/train/run_folder.hpp"

namespace legere::reporting {

inline constexpr std::size_t most_points = 200;

/// The means of neighbouring points.
inline std::vector<Chart::Point> thinned(std::span<const Chart::Point> points) {
  const std::size_t each = (points.size() + most_points - 1) / most_points;
  std::vector<Chart::Point> means;
  for (std::size_t first = 0; first < points.size(); first += each) {
    const auto part = points.subspan(first, std::min(each, points.size() - first));
    Chart::Point& mean = means.emplace_back();
    for (const auto [x, y] : part) mean = {mean.x + x / part.size(), mean.y + y / part.size()};
  }
  return means;
}

/// The loss in each stage, and the dev score if there is one. The run may still be going.
inline std::vector<Chart> run_charts(const std::filesystem::path& folder) {
  const std::filesystem::path file = RunFolder::log_of(folder);
  require(std::filesystem::exists(file), folder.string(), ": holds no run; give a folder that train wrote");
  const std::string log = read_regular_file(file, std::size_t{1} << 30);
  std::map<std::string, std::vector<Chart::Point>> losses;
  std::vector<Chart::Point> scores;
  const std::string name = file.string();
  detail::JsonSlice(name, std::string_view(log).substr(0, log.rfind('\n') + 1))
      .each_record([&](const detail::JsonSlice& slice, const Json& line) {
        reading_json(slice.where(), [&] {
          const double step = line.at("step");
          if (line.contains("loss")) losses[line.at("stage")].push_back({step, line["loss"]});
          if (line.contains("dev_loss")) losses["dev"].push_back({step, line["dev_loss"]});
          if (line.contains("dev_score")) scores.push_back({step, line["dev_score"]});
        });
      });
  std::vector<Chart> charts{{"Loss", "step", "loss"}};
  for (const auto& [stage, points] : losses) charts[0].lines.push_back({stage, thinned(points)});
  if (!scores.empty()) charts.push_back({"Dev score", "step", "accuracy or F1, %", {{"", thinned(scores)}}});
  return charts;
}

/// The share that is right among the most confident answers. Equal confidences enter together.
inline Chart precision_against_coverage(std::span<const double> confidences, std::span<const double> right) {
  std::vector<std::size_t> order(right.size());
  std::ranges::iota(order, 0UZ);
  std::ranges::sort(order, std::greater{}, [&](std::size_t i) { return confidences[i]; });
  std::vector<Chart::Point> points;
  double sum = 0;
  for (std::size_t taken = 1; taken <= order.size(); ++taken) {
    sum += right[order[taken - 1]];
    const double coverage = 100.0 * taken / order.size();
    const bool due = coverage >= (points.empty() ? 2 : points.back().x + 100.0 / most_points);
    if (taken == order.size() || (due && confidences[order[taken]] < confidences[order[taken - 1]]))
      points.push_back({coverage, 100 * sum / taken});
  }
  return {"Precision against coverage",
          "answers kept, the most confident first, %",
          "exactly right, %",
          {{"", points}}};
}

}  // namespace legere::reporting
