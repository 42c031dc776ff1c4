// Where results are written, and in which format.
#pragma once

#include <filesystem>
#include <fstream>
#include <iostream>
#include <string>
#include <utility>

#include "flags.hpp"
#include "terminal.hpp"

namespace legere::cli {

template <class Results>
void mention_cut_questions(const Results& results, ProgressBar& bar) {
  const auto cut = std::ranges::count_if(results, [](const auto& result) { return result.question_cut; });
  if (cut > 0)
    bar.say(concat("note: ", cut, " of ", results.size(), " questions were cut to fit the window"));
}

/// Standard output for "-", or a file that appears whole or not at all.
class Destination {
 public:
  /// Fails now, and not after the work, if the file cannot be written.
  Destination(std::filesystem::path path, const std::vector<std::string>& inputs) : path_(std::move(path)) {
    for (const std::string& input : inputs) {
      std::error_code absent;
      if (!is_stream() && std::filesystem::equivalent(path_, input, absent))
        throw UsageError(path_.string() + ": --out would overwrite the input");
    }
    require(!std::filesystem::is_directory(path_), path_.string(), ": is a folder");
    if (ranks.index() == 0 && !is_stream()) const AtomicFile trial(path_);
  }

  void write(const std::string& text) const {
    if (ranks.index() > 0) return;
    if (path_ == "-") {
      std::cout << text;
    } else if (is_stream()) {
      if (!(std::ofstream(path_, std::ios::app) << text << std::flush))
        fail_with_errno(path_, "cannot write");
    } else {
      write_file(std::filesystem::weakly_canonical(path_), text);
    }
  }

 private:
  /// A pipe or a device, /dev/stdout included, must be written to and not replaced.
  bool is_stream() const {
    return path_ == "-" || std::filesystem::is_other(path_) || path_.string().starts_with("/dev/std") ||
           path_.string().starts_with("/dev/fd/");
  }

  std::filesystem::path path_;
};

struct OutputFlags {
  std::string out = "-";
  PredictionFormat format = PredictionFormat::jsonl;
  int top_k = 1;

  void add_to(CLI::App& command) {
    command.add_option("--out", out, "The file to write (default: standard output)");
    add_choice(command, "--format", format, std::array{"jsonl", "squad", "dialdoc", "recam"},
               "legere's own lines, or a submission");
    command.add_option("--top-k", top_k, "Also list this many spans for each question")
        ->check(whole_number_from(1));
  }

  /// Checks all that it can before it calls `predict` for the results.
  template <class Example, class Predict>
  void write(const DataSet<Example>& set, const Destination& destination, const Predict& predict) const {
    as_usage([&] { require_format(set.examples, format); });
    destination.write(predictions_as_text(set.examples, predict(), format, top_k));
  }
};

}  // namespace legere::cli
