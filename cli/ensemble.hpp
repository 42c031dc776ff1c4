// legere ensemble: one set of predictions from those that several models made earlier.
#pragma once

#include <string>
#include <vector>

#include "members.hpp"
#include "output.hpp"

namespace legere::cli {

struct Combine {
  static constexpr const char* name = "ensemble";
  static constexpr const char* summary =
      "Combine files that predict wrote, as an ensemble of their models would";

  DataFlags data;
  OutputFlags output;
  EnsembleFlags ensemble;
  std::vector<std::string> files;
  std::vector<std::string> dev_files;

  void add_to(CLI::App& command) {
    command.add_option("predictions,--predictions", files, "A file of legere's lines for each member")
        ->required();
    data.add_to(command);
    output.add_to(command);
    ensemble.add_to(command);
    add_repeated(command, "--dev-predictions", dev_files,
                 "Each member's lines for --dev, in the same order (default: the same files)")
        ->needs("--dev")
        ->group("Ensemble");
  }

  void run(ProgressBar& bar) const {
    const std::vector<std::string>& on_dev = dev_files.empty() ? files : dev_files;
    if (on_dev.size() != files.size()) throw UsageError("give --dev-predictions once for each member");
    // Without ids, positions stand for them, and any file would seem to fit any data.
    std::error_code absent;
    if (ensemble.best && dev_files.empty() && !std::filesystem::equivalent(ensemble.dev, data.data, absent))
      throw UsageError("--dev is not --data, so --dev-predictions must be given");
    std::vector<std::string> inputs{data.data, data.documents, ensemble.dev};
    for (const auto* list : {&files, &dev_files}) inputs.append_range(*list);
    Destination destination(output.out, inputs);

    data.visit([&]<class Example>(const DataSet<Example>& set) {
      destination.write(output.as_text(set, [&] {
        const auto read_dev = [&](std::size_t member, const DataSet<Example>& dev) {
          return read_predictions(dev.examples, on_dev[member]);
        };
        std::vector<ResultsFor<Example>> results;
        for (const std::size_t member : ensemble.choose<Example>(files, data, bar, read_dev))
          results.push_back(read_predictions(set.examples, files[member]));
        return combine_all(set.examples, results, ensemble.average, output.options.disjoint,
                           output.options.top_k);
      }));
    });
  }
};

}  // namespace legere::cli
