// legere choose: one cloze question, with its options ranked.
#pragma once

#include <algorithm>
#include <numeric>

#include "predictor.hpp"

namespace legere::cli {

struct Choose {
  static constexpr const char* name = "choose";
  static constexpr const char* summary = "Rank the options for the @placeholder in one sentence";

  Predictor predictor;
  std::string context;
  ClozeExample example;
  bool json = false;

  void add_to(CLI::App& command) {
    predictor.models = {"FacebookAI/roberta-base"};
    command.add_option("question", example.question, "A text that holds @placeholder once")->required();
    command.add_option("options", example.options, "The words that might fill it")->required();
    command.add_option("--context", context, "A text file with the passage; - is standard input")->required();
    command.add_flag("--json", json, "Print a prediction line");
    predictor.add_to(command);
  }

  void run(ProgressBar& bar) {
    example.context = read_text(context);
    const Choice choice = predictor.predict(DataSet<ClozeExample>{.examples = {example}}, {}, bar).front();
    if (json) {
      std::cout << prediction_line("0", choice, 1).dump() << '\n';
      return;
    }
    std::vector<std::size_t> order(example.options.size());
    std::ranges::iota(order, 0UZ);
    std::ranges::stable_sort(order, std::greater{},
                             [&](std::size_t option) { return choice.scores[option]; });
    for (const std::size_t option : order) {
      std::cout << decimals(choice.probabilities[option], 3) << "  " << one_line(example.options[option])
                << '\n';
    }
  }
};

}  // namespace legere::cli
