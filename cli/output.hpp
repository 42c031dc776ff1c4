// The flags that say where results go, and in which format.
#pragma once

#include <array>
#include <string>

#include "destination.hpp"

namespace legere::cli {

inline void mention_cut_questions(std::size_t cut, std::size_t all, ProgressBar& bar) {
  if (cut > 0) bar.say(concat("note: ", cut, " of ", all, " questions were cut to fit the window"));
}

inline void add_top_k(CLI::App& command, PredictOptions& options) {
  command.add_option("--top-k", options.top_k, "Also list this many spans for each question")
      ->check(whole_number_from(1));
  command.add_flag("--disjoint", options.disjoint, "List only spans that overlap no better one");
}

struct OutputFlags {
  std::string out = "-";
  PredictionFormat format = PredictionFormat::jsonl;
  PredictOptions options;

  void add_to(CLI::App& command) {
    command.add_option("--out", out, "The file to write (default: standard output)");
    add_choice(command, "--format", format, std::array{"jsonl", "squad", "dialdoc", "recam"},
               "legere's own lines, or a submission");
    add_top_k(command, options);
  }

  /// Checks all that it can before it calls `predict` for the results.
  template <class Example, class Predict>
  std::string as_text(const DataSet<Example>& set, const Predict& predict) const {
    as_usage([&] { require_format(set.examples, format); });
    return predictions_as_text(set.examples, predict(), format, options.top_k);
  }
};

}  // namespace legere::cli
