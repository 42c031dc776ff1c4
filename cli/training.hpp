// A whole training job, for train and ablate: an optional warm-up, then one model or one for each fold.
// Each part is a run with a folder of its own, so a job that is started again skips those that are done.
#pragma once

#include <csignal>
#include <filesystem>
#include <string>
#include <vector>

#include "members.hpp"
#include "train_flags.hpp"

namespace legere::cli {

/// While one lives, the first Ctrl-C, SIGTERM or SIGUSR1 only asks for a stop. mpirun passes on the last of
/// these without killing its ranks soon after.
class StopSignals {
 public:
  StopSignals() {
    handle([](int signal) {
      if (received != 0 && signal == SIGINT) std::_Exit(1);  // The last whole save is safe.
      received = 1;
    });
  }
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals() { handle(SIG_DFL); }

  static bool asked() { return received != 0; }

 private:
  static void handle(void (*handler)(int)) {
    for (const int signal : {SIGINT, SIGTERM, SIGUSR1}) std::signal(signal, handler);
  }

  static inline volatile std::sig_atomic_t received = 0;
};

template <class Example>
class Training {
 public:
  static constexpr const char* metric = task_of<Example> == Task::span ? "f1" : "accuracy";

  /// Loads the model and checks all the data, and writes nothing. The data must outlive it.
  Training(TrainFlags flags, const DataFlags& data, const DataSet<Example>& train,
           const DataSet<Example>& dev, ProgressBar& bar)
      : flags_(std::move(flags)),
        train_(&train),
        dev_(&dev),
        warm_up_(data.read_labelled<Example>(flags_.warm_up_data)),
        bar_(&bar),
        pipeline_(flags_.reading.load<Example>(flags_.reading.open<Example>(flags_.model, bar),
                                               {.for_training = true})) {
    if (flags_.options.patience && dev.examples.empty()) throw UsageError("--patience needs --dev");
    naming_file(train.file, [&] {
      pipeline_.check_for_training(train.examples);
      if (flags_.folds) assign_folds(train.examples, *flags_.folds);
    });
    naming_file(dev.file, [&] { pipeline_.check(dev.examples); });
    if (!warm_up_.examples.empty())
      naming_file(warm_up_.file, [&] { pipeline_.check_for_training(warm_up_.examples); });
  }

  struct Outcome {
    std::string summary;
    double seconds = 0;
  };

  /// Leaves a checkpoint in the folder of the flags' options, or with folds an ensemble.
  Outcome run() && {
    list("new tensors: ", pipeline_.new_tensors());
    list("unused tensors: ", pipeline_.unused_tensors());
    const std::filesystem::path& out = flags_.options.folder.path;
    require(!std::filesystem::exists(out / (flags_.folds ? "config.json" : ensemble_file)), out.string(),
            ": holds ", flags_.folds ? "one model, which folds" : "folds, which one model",
            " cannot replace; choose another folder");
    if (flags_.folds) {
      const std::string summary = fit_folds();
      return {summary, seconds_};
    }
    warm_up();
    const FitReport report = fit(pipeline_, train_->examples, dev_->examples, flags_.options);
    std::string summary = concat("after ", report.losses.size(), " steps on ", report.samples, " samples");
    if (report.kept) summary += concat("; dev ", metric, " ", decimals(report.kept->score, 2));
    if (report.kept && report.kept->step < std::ssize(report.losses))
      summary += concat(", from step ", report.kept->step);
    return {summary, seconds_};
  }

 private:
  void list(const std::string& title, const std::vector<std::string>& tensors) const {
    if (!tensors.empty()) bar_->say(title + comma_separated(tensors));
  }

  FitOptions part_in(const std::filesystem::path& folder) const {
    FitOptions options = flags_.options;
    options.folder.path = folder;
    options.folder.reuse = true;
    return options;
  }

  void warm_up() {
    if (warm_up_.examples.empty()) return;
    FitOptions options = part_in(RunFolder::own_part(flags_.options.folder.path) / "warm-up");
    options.epochs = flags_.warm_up_epochs;
    options.patience.reset();
    bar_->say("warming up on " + warm_up_.file);
    fit(pipeline_, warm_up_.examples, {}, options);
  }

  std::string fit_folds() {
    RunFolder folder(flags_.options.folder, {{"job", "folds"}, {"folds", *flags_.folds}}, ranks);
    folder.commit(Json::object(), {});  // From here on, another number of folds is refused.
    warm_up();
    Json members = Json::array();
    const auto results =
        cross_validate(train_->examples, *flags_.folds, flags_.options.seed,
                       [&](int fold, const auto& train, const auto& held_out) {
                         members.push_back(concat("fold-", fold));
                         bar_->say(concat("fold ", fold + 1, " of ", *flags_.folds));
                         PipelineFor<Example> member = pipeline_;
                         fit(member, train, dev_->examples,
                             part_in(folder.path() / members.back().template get<std::string>()));
                         return member.predict(held_out, {.on_progress = bar_->callback(), .ranks = ranks});
                       });
    ranks.on_first([&] {
      folder.publish("out-of-fold.jsonl", predictions_as_text(train_->examples, results));
      folder.publish(ensemble_file, Json{{"format", ensemble_format}, {"members", members}}.dump(2) + "\n");
    });
    folder.commit(Json::object(), {}, true);
    return concat("as ", *flags_.folds, " folds; out-of-fold ", metric, " ",
                  decimals(headline(train_->examples, results), 2));
  }

  void announce(const FitPlan& plan) const {
    bar_->say(concat(plan.steps_done > 0 ? concat("resuming after ", plan.steps_done, " of ") : "",
                     plan.steps, " steps: about ", duration(plan.seconds), " and ",
                     decimals(plan.bytes / 1e9, 1), " GB, in micro-batches of ", plan.batching.token_budget,
                     " tokens", plan.batching.recompute ? " with recomputation" : ""));
  }

  FitReport fit(PipelineFor<Example>& pipeline, std::span<const Example> train, std::span<const Example> dev,
                FitOptions options) {
    options.ranks = ranks;
    options.should_stop = StopSignals::asked;
    options.on_progress = bar_->callback();
    options.on_plan = [&](const FitPlan& plan) { announce(plan); };
    options.on_warning = [&](const std::string& warning) { bar_->say("warning: " + warning); };
    options.on_dev_score = [&](const DevScore& score) {
      bar_->say(concat("step ", score.step, ": dev ", metric, " ", decimals(score.score, 2),
                       score.loss ? ", loss " + decimals(*score.loss, 4) : ""));
    };
    const StopSignals signals;
    const FitReport report = pipeline.fit(train, dev, options);
    seconds_ += report.seconds;
    if (report.stopped_early) bar_->say(concat("stopped early, after step ", report.losses.size()));
    if (report.unreachable > 0) {
      bar_->say(concat(
          "note: ", report.unreachable, " of ", train.size(),
          " answers lie whole in no window, and were not taught; a larger --overlap or --max-length helps"));
    }
    if (!report.suspects.empty()) {
      bar_->say(concat("O2U dropped ", std::ranges::count(report.suspects, true, &Suspect::dropped), " of ",
                       report.samples, " samples; its ranking is in ",
                       (RunFolder::own_part(options.folder.path) / "suspects.jsonl").string()));
    }
    return report;
  }

  TrainFlags flags_;
  const DataSet<Example>* train_;
  const DataSet<Example>* dev_;
  DataSet<Example> warm_up_;
  ProgressBar* bar_;
  PipelineFor<Example> pipeline_;
  double seconds_ = 0;
};

}  // namespace legere::cli
