// legere ablate: trains each row under each seed, scores it on each dev set, and tabulates the differences.
// Models and predictions stay in OUT/<data>/<row>/seed-<n>, so the same command, or one with more rows, seeds
// or dev sets, does only what is left.
#pragma once

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "ablation_table.hpp"
#include "training.hpp"

namespace legere::cli {

struct Ablate {
  static constexpr const char* name = "ablate";
  static constexpr const char* summary =
      "Train recipes or policy choices over several seeds, and tabulate their scores";

  std::vector<std::string> rows;
  std::vector<std::string> train_files;
  std::vector<std::string> dev_files;
  DataFlags data;
  std::filesystem::path out;
  int seeds = 3;
  std::string tune_file;
  std::optional<int> ensemble;
  std::vector<Average> averages;
  TrainFlags common;
  const CLI::App* parser = nullptr;

  void add_to(CLI::App& command) {
    parser = &command;
    command
        .add_option("rows,--row", rows,
                    "A recipe, flags of train in quotes, or both, as in \"disc --loss bi-tempered\". The "
                    "first is the baseline. "
                    "Write --row before one that starts with a flag.")
        ->required();
    add_repeated(command, "--data", train_files,
                 "Labelled data to train on; repeat it to train every row on each")
        ->required();
    add_repeated(command, "--dev", dev_files,
                 "Labelled data to score on; repeat it to score every model on each")
        ->required();
    command.add_option("--tune", tune_file,
                       "Other labelled data, on which runs choose their model and calibrate it");
    data.add_documents_to(command);
    data.add_offsets_to(command);
    command.add_option("--out", out, "The folder for the runs, table.md and table.csv")->required();
    command.add_option("--seeds", seeds, "Runs of each row, with the seeds from 0")
        ->check(whole_number_from(1))
        ->capture_default_str();
    command
        .add_option("--ensemble", ensemble,
                    "Add the ensemble of this many rows: the best on the dev set in the place of their "
                    "--data, or else the first")
        ->check(whole_number_from(1));
    add_named<Average>(command, "--average", average_names,
                       "The ensemble's rule; repeat it for a row each (default: auto)",
                       [this](Average average) { averages.push_back(average); })
        ->trigger_on_parse()
        ->needs("--ensemble");
    common.add_to(command);
    command.get_option("--keep")->default_str("last");
  }

  void run(ProgressBar& bar) {
    common.note_given(*parser);
    if (ensemble && std::cmp_greater(*ensemble, rows.size()))
      throw UsageError("--ensemble is larger than the number of rows");
    if (std::set(rows.begin(), rows.end()).size() < rows.size()) throw UsageError("a row is given twice");
    if (ensemble && averages.empty()) averages = {Average::automatic};
    for (const std::string& row : rows) flags_of(row);
    ranks.on_first([&] { RunFolder::require_usable({out}); });
    data.data = train_files.front();
    data.visit([&]<class Example>(const DataSet<Example>& first) { ablate(first, bar); });
  }

 private:
  /// For each seed, the results on each dev set.
  template <class Example>
  struct Trained {
    std::string name;
    std::vector<std::vector<ResultsFor<Example>>> results;
    double seconds = 0;
  };

  TrainFlags flags_of(const std::string& row) const {
    TrainFlags flags = common.with(trim(row).starts_with('-') ? row : "--recipe " + row).completed();
    // A model chosen on the set that scores it would look better than it is.
    if (!flags.given.contains("--keep")) flags.options.keep = FitOptions::Keep::last;
    return flags;
  }

  /// Readable, and different for different texts.
  static std::string folder_name(const std::string& text) {
    std::string plain;
    for (const char c : text.substr(0, 80)) {
      const bool allowed =
          std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || (c == '.' && !plain.empty());
      if (allowed || (!plain.empty() && !plain.ends_with('-'))) plain += allowed ? c : '-';
    }
    return plain == text ? plain : plain + "-" + Fingerprint().add(text).text().substr(1);
  }

  /// A file goes by its own name, unless another of the list has the same.
  static std::string short_name(const std::string& file, const std::vector<std::string>& list) {
    const auto own = [](const std::string& path) { return std::filesystem::path(path).filename().string(); };
    return std::ranges::count(list, own(file), own) > 1 ? file : own(file);
  }

  /// Always from the saved lines, so that a table is the same whether or not its run was resumed.
  template <class Example>
  static ResultsFor<Example> results_of(const TrainFlags& flags, const DataSet<Example>& dev,
                                        ProgressBar& bar) {
    std::string name = "predictions-" + Fingerprint::of(std::span(dev.examples)).substr(1);
    if constexpr (task_of<Example> == Task::span)
      name += "-" + Fingerprint::of_boundaries(dev.examples).substr(1);
    constexpr int top_k = Calibration::rivals;  // For an ensemble to average.
    std::vector<ResultsFor<Example>> members;
    for (const std::string& member : members_of(flags.options.folder.path)) {
      const std::filesystem::path file = RunFolder::own_part(member) / (name + ".jsonl");
      if (!ranks.ask_first([&] { return std::filesystem::exists(file); })) {
        const auto pipeline = flags.reading.load<Example>(flags.reading.open<Example>(member, bar));
        const auto results =
            pipeline.predict(dev.examples, {.top_k = top_k, .on_progress = bar.callback(), .ranks = ranks});
        ranks.on_first([&] {
          write_file(file, predictions_as_text(dev.examples, results, PredictionFormat::jsonl, top_k));
        });
      }
      members.push_back(read_predictions(dev.examples, file));
    }
    return combine_all(dev.examples, members);
  }

  template <class Example>
  Training<Example> training(TrainFlags flags, const DataSet<Example>& train, const DataSet<Example>& tune,
                             const DataSet<Example>& dev, ProgressBar& bar) const {
    static const DataSet<Example> none;
    const bool watches = flags.options.keep != FitOptions::Keep::last || flags.options.patience;
    const bool calibrates = task_of<Example> == Task::span && flags.options.calibrate;
    if (!tune_file.empty()) return {flags, data, train, watches || calibrates ? tune : none, bar};
    flags.options.calibrate = false;  // Not on the set that scores it.
    return {flags, data, train, watches ? dev : none, bar};
  }

  template <class Example>
  Trained<Example> train_row(const std::string& row, const DataSet<Example>& train,
                             const DataSet<Example>& tune, const std::vector<DataSet<Example>>& devs,
                             std::size_t own_dev, ProgressBar& bar) const {
    Trained<Example> trained{row, {}};
    TrainFlags flags = flags_of(row);
    for (int seed = 0; seed < seeds; ++seed) {
      bar.say(concat("== ", row, ", seed ", seed, ", on ", train.file));
      flags.options.seed = seed;
      flags.options.folder.path =
          out / folder_name(short_name(train.file, train_files)) / folder_name(row) / concat("seed-", seed);
      flags.options.folder.reuse = true;
      trained.seconds += training(flags, train, tune, devs[own_dev], bar).run().seconds / seeds;
      auto& results = trained.results.emplace_back();
      for (const DataSet<Example>& dev : devs) results.push_back(results_of(flags, dev, bar));
    }
    return trained;
  }

  /// For each seed, of that seed's runs.
  template <class Example>
  Trained<Example> ensemble_row(std::span<const Trained<Example>> trained, Average average,
                                const std::vector<DataSet<Example>>& devs, std::size_t own_dev) const {
    Trained<Example> joint{
        concat("ensemble of ", std::cmp_less(*ensemble, trained.size()) ? "the best " : "all ", *ensemble,
               average == Average::automatic
                   ? ""
                   : concat(" by ", average_names.at(static_cast<std::size_t>(average)))),
        {}};
    for (int seed = 0; seed < seeds; ++seed) {
      std::vector<double> scores;
      scores.reserve(trained.size());
      for (const auto& row : trained)
        scores.push_back(headline(devs[own_dev].examples, row.results[seed][own_dev]));
      const std::vector<std::size_t> chosen = best_members(scores, *ensemble);
      for (const std::size_t row : chosen) joint.seconds += trained[row].seconds / seeds;
      auto& results = joint.results.emplace_back();
      for (std::size_t dev = 0; dev < devs.size(); ++dev) {
        std::vector<ResultsFor<Example>> members;
        members.reserve(chosen.size());
        for (const std::size_t row : chosen) members.push_back(trained[row].results[seed][dev]);
        results.push_back(combine_all(devs[dev].examples, members, average));
      }
    }
    return joint;
  }

  template <class Example>
  static std::vector<AblationTable::Row> scored(const std::vector<Trained<Example>>& trained,
                                                const DataSet<Example>& set, std::size_t dev) {
    std::vector<AblationTable::Row> lines;
    for (const auto& row : trained) {
      lines.push_back({row.name, {}, row.seconds});
      for (const auto& seed : row.results) {
        const auto metrics = PipelineFor<Example>::score(set.examples, seed[dev]);
        lines.back().runs.push_back(metrics.measures());
        if constexpr (task_of<Example> == Task::span) {
          std::optional<double>& mean = lines.back().calibration_error;
          mean = mean.value_or(0) + *metrics.calibration_error / row.results.size();
        }
      }
    }
    return lines;
  }

  template <class Example>
  void ablate(const DataSet<Example>& first, ProgressBar& bar) const {
    std::vector<DataSet<Example>> trains{first};
    std::vector<DataSet<Example>> devs;
    devs.reserve(dev_files.size());
    for (const std::string& file : std::span(train_files).subspan(1))
      trains.push_back(data.read_labelled<Example>(file));
    for (const std::string& file : dev_files) devs.push_back(data.read_labelled<Example>(file));
    const DataSet<Example> tune = data.read_labelled<Example>(tune_file);
    for (const Average average : averages) as_usage([&] { require_rule(task_of<Example>, average); });
    // A mistake in the last row, or the last file, must not wait for the runs before it.
    for (const std::string& row : rows) {
      for (std::size_t i = 0; i < std::max(trains.size(), devs.size()); ++i)
        Training<Example>(flags_of(row), data, trains[i % trains.size()], devs[i % devs.size()], bar);
    }

    const RunFolder folder({out}, {{"job", "an ablation"}}, ranks);
    AblationTable table;
    for (std::size_t i = 0; i < trains.size(); ++i) {
      const std::size_t own_dev = i < devs.size() ? i : 0;
      std::vector<Trained<Example>> trained;
      trained.reserve(rows.size() + averages.size());
      for (const std::string& row : rows)
        trained.push_back(train_row(row, trains[i], tune, devs, own_dev, bar));
      for (const Average average : averages)
        trained.push_back(
            ensemble_row<Example>(std::span(trained).first(rows.size()), average, devs, own_dev));
      for (std::size_t dev = 0; dev < devs.size(); ++dev)
        table.add(short_name(trains[i].file, train_files), short_name(devs[dev].file, dev_files),
                  scored(trained, devs[dev], dev));
    }
    ranks.on_first([&] {
      folder.publish("table.md", table.markdown());
      folder.publish("table.csv", table.csv());
    });
    std::cout << table.markdown();
  }
};

}  // namespace legere::cli
