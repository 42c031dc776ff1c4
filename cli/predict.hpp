// legere predict: a result for each example of a data set. JSON lines stream through one model, so memory
// does not grow with the file, and a pipe gets each answer without having to end.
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
    Destination destination(output.out, {data.data, data.documents, predictor.ensemble.dev});
    if (output.format != PredictionFormat::jsonl) {
      return data.visit([&](const auto& set) {
        destination.write(
            output.as_text(set, [&] { return predictor.predict(set, data, bar, output.options); }));
      });
    }
    // An ensemble would load its members again for each piece, and ranks must cut their pieces alike.
    const bool in_pieces = predictor.members().size() == 1 && (ranks.count() == 1 || is_file());
    const std::size_t piece_bytes =
        !in_pieces ? at_once : ranks.count() * (destination.is_stream() ? 1 << 17 : 1 << 22);
    ExampleReader reader(data.data, data.documents);
    std::visit(
        [&](auto&& first) {
          stream(std::forward<decltype(first)>(first), reader, piece_bytes, destination, bar);
        },
        reader.next(piece_bytes).value());
  }

 private:
  struct Tally {
    std::size_t done = 0;
    std::size_t cut = 0;
    std::size_t failed = 0;
    std::string first_error;
  };

  bool is_file() const { return data.data != "-" && std::filesystem::is_regular_file(data.data); }

  /// Reads the file through, which also finds a broken line before any work. 0 for a pipe.
  std::size_t count_examples(std::size_t piece_bytes) const {
    if (!is_file()) return 0;
    ExampleReader reader(data.data, data.documents);
    std::size_t count = 0;
    while (const auto piece = reader.next(piece_bytes))
      count += std::visit([](const auto& examples) { return examples.size(); }, *piece);
    return count;
  }

  template <class Example>
  void stream(std::vector<Example> first, ExampleReader& reader, std::size_t piece_bytes,
              Destination& destination, ProgressBar& bar) const {
    DataSet<Example> set{data.data, std::move(first)};
    const std::size_t total = reader.at_end() ? set.examples.size() : count_examples(piece_bytes);
    OpenModels<Example> models(predictor, data, bar);
    Tally tally;
    PredictOptions options = output.options;
    options.keep_going = true;
    options.on_progress = [&, show = bar.callback()](Progress progress) {
      progress.done =
          tally.done + set.examples.size() * progress.done / std::max<std::size_t>(progress.total, 1);
      progress.total = total;
      show(progress);
    };
    for (;;) {
      const ResultsFor<Example> results = models.predict(set, options);
      bar.erase();
      destination.append(predictions_as_text(set.examples, results, PredictionFormat::jsonl, options.top_k));
      for (const auto& result : results) {
        ++tally.done;
        tally.cut += result.question_cut ? 1 : 0;
        if (!result.error.empty() && tally.failed++ == 0) tally.first_error = result.error;
      }
      std::optional<Examples> piece = reader.next(piece_bytes);
      if (!piece) break;
      set.examples = std::get<std::vector<Example>>(std::move(*piece));
    }
    mention_cut_questions(tally.cut, tally.done, bar);
    if (tally.failed < tally.done) destination.commit();
    require(tally.failed == 0, detail::input_name(data.data), ": ", tally.first_error, " (", tally.failed,
            " of ", tally.done, " examples failed",
            tally.failed < tally.done ? "; their lines have an \"error\")" : ")");
  }
};

}  // namespace legere::cli
