// Predicting with the model that --model names, or with several as an ensemble.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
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

  std::vector<std::string> members() const {
    std::vector<std::string> all;
    for (const std::string& model : models) std::ranges::move(members_of(model), std::back_inserter(all));
    return all;
  }

  /// For one data set.
  template <class Example>
  ResultsFor<Example> predict(const DataSet<Example>& set, const DataFlags& data, ProgressBar& bar,
                              PredictOptions options = {}) const;
};

/// Members run one after another, so memory holds one model at a time. The last stays for the next call.
template <class Example>
class OpenModels {
 public:
  OpenModels(const Predictor& predictor, const DataFlags& data, ProgressBar& bar) : predictor_(&predictor) {
    const std::vector<std::string> members = predictor.members();
    for (const std::string& member : members)
      checkpoints_.push_back(predictor.flags.open<Example>(member, bar));
    chosen_ = predictor.ensemble.choose<Example>(members, data, bar,
                                                 [&](std::size_t member, const DataSet<Example>& dev) {
                                                   return run(member, dev, {.on_progress = bar.callback()});
                                                 });
  }

  ResultsFor<Example> predict(const DataSet<Example>& set, const PredictOptions& options) {
    if (chosen_.size() == 1) return run(chosen_.front(), set, options);
    return predict_together(
        set.examples, chosen_.size(), predictor_->ensemble.average, options,
        [&](std::size_t i, const PredictOptions& own) { return run(chosen_[i], set, own); });
  }

 private:
  ResultsFor<Example> run(std::size_t member, const DataSet<Example>& set, PredictOptions options) {
    if (std::exchange(loaded_, member) != member) {
      pipeline_.reset();
      pipeline_ = predictor_->flags.load<Example>(checkpoints_[member]);
      if (predictor_->on_loaded) predictor_->on_loaded(pipeline_->settings());
    }
    if (!options.keep_going) naming_file(set.file, [&] { pipeline_->check(set.examples); });
    options.ranks = ranks;
    return pipeline_->predict(set.examples, options);
  }

  const Predictor* predictor_;
  std::vector<Checkpoint> checkpoints_;
  std::optional<std::size_t> loaded_;
  std::optional<PipelineFor<Example>> pipeline_;
  std::vector<std::size_t> chosen_;
};

template <class Example>
ResultsFor<Example> Predictor::predict(const DataSet<Example>& set, const DataFlags& data, ProgressBar& bar,
                                       PredictOptions options) const {
  options.on_progress = bar.callback();
  ResultsFor<Example> results = OpenModels<Example>(*this, data, bar).predict(set, options);
  mention_cut_questions(std::ranges::count(results, true, &PipelineFor<Example>::Result::question_cut),
                        results.size(), bar);
  return results;
}

}  // namespace legere::cli
