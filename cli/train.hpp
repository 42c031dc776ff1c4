// legere train: fine-tunes a checkpoint and saves the result.
#pragma once

#include "training.hpp"

namespace legere::cli {

struct Train {
  static constexpr const char* name = "train";
  static constexpr const char* summary =
      "Fine-tune a model into a checkpoint folder; the same command resumes";

  DataFlags data;
  std::string dev;
  TrainFlags flags;
  const CLI::App* parser = nullptr;

  void add_to(CLI::App& command) {
    parser = &command;
    data.add_to(command);
    data.add_offsets_to(command);
    command.add_option("--dev", dev, "Labelled data to score on the way, and to choose the result by");
    command.add_option("--out", flags.options.folder.path, "The folder for the run and its model")
        ->required();
    command.add_flag("--overwrite", flags.options.folder.overwrite,
                     "Allow a folder that is not empty, and replace the model in it");
    flags.add_to(command);
    command.add_option("--seed", flags.options.seed, "For the order of samples, dropout and new tensors")
        ->group("Training")
        ->capture_default_str();
  }

  void run(ProgressBar& bar) {
    flags.note_given(*parser);
    const TrainFlags complete = flags.completed();
    const RunFolderOptions& folder = complete.options.folder;
    if (folder.path.empty()) throw UsageError("--out names no folder");
    ranks.on_first([&] { RunFolder::require_usable(folder); });
    data.visit([&]<class Example>(const DataSet<Example>& train) {
      const DataSet<Example> dev_set = data.read_labelled<Example>(dev);
      const auto outcome = Training<Example>(complete, data, train, dev_set, bar).run();
      std::cout << "saved " << one_line(folder.path.string()) << " " << outcome.summary << '\n';
    });
  }
};

}  // namespace legere::cli
