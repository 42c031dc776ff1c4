// Predicting with the model that --model names, or with several as an ensemble.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "members.hpp"
#include "output.hpp"

namespace legere::cli {

struct Predictor {
  std::vector<std::string> models;
  ModelFlags flags;
  EnsembleFlags ensemble;
  std::function<void(const Json& settings)> on_loaded;

  /// Returns the option --model.
  CLI::Option* add_to(CLI::App& command) {
    CLI::Option* model = add_repeated(command, "--model", models,
                                      "A checkpoint folder or a Hugging Face id; repeat it for an ensemble");
    if (!models.empty()) model->default_str(models.front());
    ensemble.add_to(command);
    flags.add_to(command);
    return model;
  }

  /// Members run one after another, so memory holds one model at a time.
  template <class Example>
  ResultsFor<Example> predict(const DataSet<Example>& set, const DataFlags& data, ProgressBar& bar,
                              int top_k = 1) const {
    std::vector<std::string> members;
    for (const std::string& model : models) std::ranges::move(members_of(model), std::back_inserter(members));
    std::vector<Checkpoint> checkpoints;
    checkpoints.reserve(members.size());
    for (const std::string& member : members) checkpoints.push_back(flags.open<Example>(member, bar));

    const auto run = [&](std::size_t member, const DataSet<Example>& on) {
      const auto pipeline = flags.load<Example>(checkpoints[member]);
      if (on_loaded) on_loaded(pipeline.settings());
      naming_file(on.file, [&] { pipeline.check(on.examples); });
      return pipeline.predict(on.examples, {.top_k = top_k, .on_progress = bar.callback(), .ranks = ranks});
    };
    std::vector<ResultsFor<Example>> results;
    for (const std::size_t member : ensemble.choose<Example>(members, data, bar, run))
      results.push_back(run(member, set));
    ResultsFor<Example> combined = results.size() == 1 ? std::move(results.front())
                                                       : combine_all(set.examples, results, ensemble.average);
    mention_cut_questions(combined, bar);
    return combined;
  }
};

}  // namespace legere::cli
