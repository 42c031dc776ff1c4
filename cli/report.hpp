// legere report: one HTML page on a run, on a model's answers, or on predictions made earlier.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "predictor.hpp"

namespace legere::cli {

struct WriteReport {
  static constexpr const char* name = "report";
  static constexpr const char* summary =
      "Write an HTML page with a run's curves, scores by slice, and the misses";

  std::string run_folder;
  DataFlags data;
  Predictor predictor;
  std::string predictions;
  std::string out = "-";
  std::string csv;
  int listed = 100;

  void add_to(CLI::App& command) {
    command.add_option("run,--run", run_folder,
                       "A folder that train wrote. With --data alone, it is the model too.");
    data.add_to(command);
    command.get_option("--data")->required(false);
    command.add_option("--predictions", predictions, "Lines from predict; --model then only explains them")
        ->needs("--data");
    command.add_option("--out", out, "The page to write (default: standard output)");
    command.add_option("--csv", csv, "Also write every miss to this file")->needs("--data");
    command.add_option("--misses", listed, "The most to list on the page, of each cause")
        ->check(whole_number_from(0))
        ->capture_default_str();
    predictor.add_to(command);
  }

  void run(ProgressBar& bar) {
    if (!run_folder.empty() && predictor.models.empty() && predictions.empty())
      predictor.models = {run_folder};
    if (predictor.models.empty() && predictions.empty())
      throw UsageError("report needs a run, --model or --predictions");
    const std::vector<std::string> inputs{data.data, data.documents, predictions, predictor.ensemble.dev};
    if (!csv.empty() && std::filesystem::weakly_canonical(std::filesystem::absolute(csv)) ==
                            std::filesystem::weakly_canonical(std::filesystem::absolute(out)))
      throw UsageError("--csv and --out name the same file");
    std::optional<Destination> table;
    if (!csv.empty()) table.emplace(csv, inputs);
    Destination page(out, inputs);

    const std::string subject = predictions.empty() ? comma_separated(predictor.models) : predictions;
    Report report(data.data.empty() ? subject : subject + " on " + data.data, listed);
    for (const std::string& folder : run_folder.empty() ? predictor.members() : members_of(run_folder)) {
      if (!run_folder.empty() || data.data.empty() || std::filesystem::exists(RunFolder::log_of(folder)))
        report.add_run(folder);
    }
    if (!data.data.empty()) data.visit([&](const auto& set) { add_predictions(report, set, bar); });
    page.write(report.html());
    if (table) table->write(report.csv());
  }

 private:
  /// Only the misses need them.
  static void add_window_scores(const AnyClozePipeline& pipeline, std::span<const ClozeExample> examples,
                                std::span<Choice> choices) {
    std::vector<ClozeExample> missed;
    std::vector<Choice*> wrong;
    for (std::size_t i = 0; i < examples.size(); ++i) {
      if (choices[i].index == examples[i].label) continue;
      missed.push_back(examples[i]);
      wrong.push_back(&choices[i]);
    }
    if (missed.empty()) return;
    for (std::size_t i = 0; Choice& again : pipeline.predict(missed, {.window_scores = true}))
      wrong[i++]->windows = std::move(again.windows);
  }

  template <class Example>
  void add_predictions(Report& report, const DataSet<Example>& set, ProgressBar& bar) const {
    naming_file(set.file, [&] { require_labels(set.examples); });
    ResultsFor<Example> results = predictions.empty()
                                      ? predictor.predict(set, data, bar, {.window_scores = true})
                                      : read_predictions(set.examples, predictions);
    const std::vector<std::string> members = predictor.members();
    if (members.size() != 1) return report.add_predictions(set.examples, results);
    const ModelFlags& flags = predictor.flags;
    const auto pipeline =
        flags.load<Example>(flags.open<Example>(members.front(), bar), {.for_training = true});
    if constexpr (task_of<Example> == Task::cloze) {
      if (!predictions.empty()) add_window_scores(pipeline, set.examples, results);
    }
    report.add_predictions(set.examples, results, pipeline.survey(set.examples));
  }
};

}  // namespace legere::cli
