// legere eval: the official metrics of a model, or of predictions made earlier.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>

#include "predictor.hpp"

namespace legere::cli {

struct Eval {
  static constexpr const char* name = "eval";
  static constexpr const char* summary = "Score a model, or a file of predictions, on labelled data";

  DataFlags data;
  Predictor predictor;
  std::string predictions;
  std::string baseline;
  bool json = false;

  void add_to(CLI::App& command) {
    data.add_to(command);
    CLI::Option* file = command.add_option(
        "--predictions", predictions,
        "In place of --model: lines from predict, or a SQuAD, DialDoc or ReCAM submission");
    command.add_option("--baseline", baseline,
                       "Other predictions: also report the change from them, and how many answers differ");
    command.add_flag("--json", json, "Print one JSON object");
    predictor.add_to(command)->excludes(file);
  }

  void run(ProgressBar& bar) {
    if (predictor.models.empty() && predictions.empty())
      throw UsageError("eval needs --model or --predictions");
    data.visit([&](const auto& set) {
      naming_file(set.file, [&] { require_labels(set.examples); });
      print(predictions.empty() || !baseline.empty() ? score_all(set, bar) : score_those_predicted(set, bar));
    });
  }

 private:
  static std::size_t decision_of(const Choice& choice) { return choice.index; }
  static std::string decision_of(const Answer& answer) { return answer.text; }

  void add_calibration(OrderedJson& /*figures*/, const ClozeMetrics& /*has none*/) const {}

  void add_calibration(OrderedJson& figures, const SpanMetrics& metrics) const {
    if (metrics.calibration_error) figures["calibration_error"] = *metrics.calibration_error;
    if (!confidences_.empty())
      figures["calibration_error"] = calibration_error(confidences_, metrics.exact_each);
  }

  template <class Metrics>
  OrderedJson figures_of(const Metrics& metrics) const {
    OrderedJson figures{{"count", metrics.count}};
    for (const Measure& measure : metrics.measures()) {
      figures[measure.name] = measure.value;
      figures[measure.name + "_interval"] = {measure.interval.low, measure.interval.high};
    }
    add_calibration(figures, metrics);
    return figures;
  }

  template <class Example>
  auto decide(const DataSet<Example>& set, ProgressBar& bar) {
    if (!predictions.empty()) return read_decisions(set.examples, predictions, &confidences_);
    bool may_abstain = false;
    predictor.on_loaded = [&](const Json& settings) {
      may_abstain = may_abstain || settings.value("no_answer", false);
    };
    decltype(read_decisions(set.examples, predictions)) decisions;
    const ResultsFor<Example> results = predictor.predict(set, data, bar);
    for (const auto& result : results) decisions.push_back(decision_of(result));
    if constexpr (task_of<Example> == Task::span) {
      for (const Answer& answer : results) confidences_.push_back(answer.confidence);
      if (const std::size_t count = detail::count_unanswerable(set.examples); count > 0 && !may_abstain) {
        bar.say(concat("note: ", count, " of ", set.examples.size(),
                       " questions have no answer, but the model may not abstain; --no-answer on lets it"));
      }
    }
    return decisions;
  }

  template <class Example>
  OrderedJson score_all(const DataSet<Example>& set, ProgressBar& bar) {
    if (baseline.empty()) return figures_of(score(set.examples, decide(set, bar)));
    const auto before = read_decisions(set.examples, baseline);
    const auto after = decide(set, bar);
    const auto metrics = score(set.examples, after);
    OrderedJson figures = figures_of(metrics);
    const std::vector<Measure> old_measures = score(set.examples, before).measures();
    for (std::size_t i = 0; const Measure& measure : metrics.measures()) {
      const Measure& old = old_measures[i++];
      figures[measure.name + "_change"] = measure.value - old.value;
      figures[measure.name + "_p"] = paired_test(measure.each, old.each);
    }
    figures["differing"] = 100 *
                           std::inner_product(after.begin(), after.end(), before.begin(), 0.0, std::plus{},
                                              std::not_equal_to{}) /
                           after.size();
    return figures;
  }

  template <class Example>
  OrderedJson score_those_predicted(const DataSet<Example>& set, ProgressBar& bar) const {
    const auto [metrics, missing, unknown] = score_file(set.examples, predictions);
    OrderedJson figures = figures_of(metrics);
    if (missing > 0) {
      figures["missing"] = missing;
      bar.say(concat("note: ", missing, " of ", set.examples.size(),
                     " examples have no prediction, and are not scored"));
    }
    if (unknown > 0) bar.say(concat("note: ", unknown, " predictions match no example"));
    return figures;
  }

  void print(const OrderedJson& figures) const {
    if (json) {
      std::cout << figures.dump() << '\n';
      return;
    }
    std::cout << "count     " << figures["count"] << '\n';
    for (const std::string metric : {"accuracy", "exact", "f1"}) {
      if (!figures.contains(metric)) continue;
      const OrderedJson& interval = figures[metric + "_interval"];
      std::cout << std::left << std::setw(10) << metric << decimals(figures[metric], 2) << "  (95 % interval "
                << decimals(interval[0], 2) << " to " << decimals(interval[1], 2) << ")";
      if (!baseline.empty())
        std::cout << "  " << signed_points(figures[metric + "_change"])
                  << " from the baseline, p = " << decimals(figures[metric + "_p"], 3);
      std::cout << '\n';
    }
    if (!baseline.empty())
      std::cout << "differing " << decimals(figures["differing"], 2) << " % of the answers\n";
    if (figures.contains("calibration_error"))
      std::cout << "calibration error " << decimals(figures["calibration_error"], 3) << '\n';
  }

  std::vector<double> confidences_;  ///< Of the answers that `decide` gave, if all have one.
};

}  // namespace legere::cli
