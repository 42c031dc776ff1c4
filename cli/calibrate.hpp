// legere calibrate: fits a span model's confidence and no-answer threshold, without training it.
#pragma once

#include "model_flags.hpp"

namespace legere::cli {

struct Calibrate {
  static constexpr const char* name = "calibrate";
  static constexpr const char* summary =
      "Fit a span model's confidence and no-answer threshold on labelled data, and save it with them";

  std::string model;
  DataFlags data;
  ModelFlags flags;
  std::filesystem::path out;
  bool overwrite = false;

  void add_to(CLI::App& command) {
    command.add_option("--model", model, "A checkpoint folder or a Hugging Face id")->required();
    data.add_to(command);
    command.add_option("--out", out, "The folder for the calibrated model")->required();
    command.add_flag("--overwrite", overwrite,
                     "Allow a folder that is not empty, and replace the model in it");
    flags.add_to(command);
  }

  void run(ProgressBar& bar) const {
    if (out.empty()) throw UsageError("--out names no folder");
    ranks.on_first([&] { RunFolder::require_usable({.path = out, .overwrite = overwrite}); });
    const std::vector<SpanExample> dev = read_span(data.data, data.documents);
    auto pipeline = flags.load<SpanExample>(flags.open<SpanExample>(model, bar));
    naming_file(data.data, [&] {
      require_labels(dev);
      pipeline.check(dev);
    });
    const SpanMetrics metrics = pipeline.calibrate(dev, {.on_progress = bar.callback(), .ranks = ranks});
    ranks.on_first([&] { pipeline.save(out, {.overwrite = overwrite}); });
    std::cout << "saved " << one_line(out.string()) << "; on this data, f1 " << decimals(metrics.f1, 2)
              << " and calibration error " << decimals(*metrics.calibration_error, 3) << '\n';
  }
};

}  // namespace legere::cli
