// An ablation's results as Markdown and as CSV. Users' names for rows and files stay text in both.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "legere/data/comparison.hpp"
#include "legere/report/markup.hpp"
#include "terminal.hpp"

namespace legere::cli {

using markup::in_csv;

class AblationTable {
 public:
  struct Row {
    std::string name;
    std::vector<std::vector<Measure>> runs;     ///< For each seed, its measures.
    double seconds = 0;                         ///< Of training, for one seed.
    std::optional<double> calibration_error{};  ///< For span; the mean over the seeds.
  };

  /// The first row is the baseline.
  void add(const std::string& train, const std::string& dev, const std::vector<Row>& rows) {
    const std::vector<Measure>& measures = rows.front().runs.front();
    markdown_ +=
        concat("Trained on ", in_markdown(train), ", and scored on the ", measures.front().each.size(),
               " questions of ", in_markdown(dev), ":\n\n",
               "| Row | Measure | Score | 95 % interval | Deviation over seeds | Against the first "
               "row | p | Training |",
               rows.front().calibration_error ? " Calibration error |" : "",
               "\n|---|---|--:|--:|--:|---|--:|--:|", rows.front().calibration_error ? "--:|\n" : "\n");
    for (std::size_t measure = 0; measure < measures.size(); ++measure) {
      const SeedAverage baseline = average(rows.front(), measure);
      for (const Row& row : rows) {
        const SeedAverage own = average(row, measure);
        const auto difference = &row == &rows.front() ? std::nullopt : std::optional(compare(own, baseline));
        add_markdown(row, own, difference);
        csv_ += concat(in_csv(train), ",", in_csv(dev), ",");
        add_csv(row, own, difference);
      }
    }
    markdown_ += '\n';
  }

  std::string markdown() const {
    return markdown_ +
           "A difference is noise if a paired test over the questions gives p of 0.05 or more, or if it is "
           "within two\n"
           "standard errors over the seeds. One seed says nothing of the latter, and of twenty comparisons "
           "about one\n"
           "passes by chance.\n";
  }
  const std::string& csv() const { return csv_; }

 private:
  static SeedAverage average(const Row& row, std::size_t measure) {
    std::vector<Measure> runs;
    runs.reserve(row.runs.size());
    for (const std::vector<Measure>& run : row.runs) runs.push_back(run[measure]);
    return SeedAverage::of(runs);
  }

  static std::string in_markdown(const std::string& text) {
    std::string escaped;
    for (const char c : one_line(text))
      escaped += !std::string_view("\\`*_[]<>|&~$").contains(c) ? std::string{c} : std::string{'\\', c};
    return escaped;
  }

  void add_markdown(const Row& row, const SeedAverage& own, const std::optional<Difference>& difference) {
    const Measure& mean = own.mean;
    markdown_ +=
        concat("| ", in_markdown(row.name), " | ", mean.name, " | ", decimals(mean.value, 2), " | ",
               decimals(mean.interval.low, 1), " to ", decimals(mean.interval.high, 1), " | ",
               own.seeds > 1 ? decimals(own.deviation, 2) : "", " | ",
               difference ? signed_points(difference->points) + (difference->is_noise ? ", noise" : "") : "",
               " | ", difference ? decimals(difference->p, 3) : "", " | ", duration(row.seconds),
               row.calibration_error ? " | " + decimals(*row.calibration_error, 3) : "", " |\n");
  }

  void add_csv(const Row& row, const SeedAverage& own, const std::optional<Difference>& difference) {
    const Measure& mean = own.mean;
    csv_ += concat(in_csv(row.name), ",", mean.name, ",", mean.each.size(), ",", own.seeds, ",",
                   decimals(mean.value, 4), ",", decimals(mean.interval.low, 4), ",",
                   decimals(mean.interval.high, 4), ",", own.seeds > 1 ? decimals(own.deviation, 4) : "", ",",
                   difference ? concat(decimals(difference->points, 4), ",", decimals(difference->p, 4),
                                       difference->is_noise ? ",yes" : ",no")
                              : ",,",
                   ",", decimals(row.seconds, 1), ",",
                   row.calibration_error ? decimals(*row.calibration_error, 4) : "", "\n");
  }

  std::string markdown_;
  std::string csv_ =
      "train,dev,row,measure,questions,seeds,score,low,high,seed_deviation,difference,p,noise,seconds,"
      "calibration_error\n";
};

}  // namespace legere::cli
