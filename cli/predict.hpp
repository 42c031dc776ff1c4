// legere predict: a result for each example of a data set.
#pragma once

#include "predictor.hpp"

namespace legere::cli {

struct Predict {
  static constexpr const char* name = "predict";
  static constexpr const char* summary = "Write a JSON line for each example of a data set, or a submission";

  DataFlags data;
  OutputFlags output;
  Predictor predictor;

  void add_to(CLI::App& command) {
    data.add_to(command);
    output.add_to(command);
    predictor.add_to(command)->required();
  }

  void run(ProgressBar& bar) const {
    const Destination destination(output.out, {data.data, data.documents, predictor.ensemble.dev});
    data.visit([&](const auto& set) {
      output.write(set, destination, [&] { return predictor.predict(set, data, bar, output.top_k); });
    });
  }
};

}  // namespace legere::cli
