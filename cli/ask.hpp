// legere ask: one span answer, shown in its passage.
#pragma once

#include <unistd.h>

#include "predictor.hpp"

namespace legere::cli {

struct Ask {
  static constexpr const char* name = "ask";
  static constexpr const char* summary = "Answer one question from a passage, or from the best of several";
  static constexpr const char* usual_model = "deepset/roberta-base-squad2";

  Predictor predictor;
  std::vector<std::string> contexts;
  std::string question;
  PredictOptions options;
  bool json = false;

  void add_to(CLI::App& command) {
    predictor.models = {usual_model};
    command.add_option("question", question, "The question")->required();
    add_repeated(command, "--context", contexts,
                 "A text file with the passage; - is standard input. Repeat it to search several.")
        ->required();
    add_top_k(command, options);
    command.add_flag("--json", json, "Print a prediction line");
    predictor.add_to(command);
  }

  void run(ProgressBar& bar) {
    // It was trained on SQuAD 2.0, and so knows when a passage is silent.
    if (predictor.models == std::vector<std::string>{usual_model} && predictor.flags.no_answer.empty())
      predictor.flags.no_answer = "on";
    SpanExample example{.question = question, .context = read_text(contexts.front())};
    for (const std::string& file : std::span(contexts).subspan(1))
      example.other_documents.push_back({read_text(file)});
    const Answer answer =
        predictor.predict(DataSet<SpanExample>{.examples = {example}}, {}, bar, options).front();
    if (json) {
      std::cout << prediction_line("0", answer, options.top_k).dump() << '\n';
      return;
    }
    if (answer.found()) {
      std::cout << one_line(answer.text) << "\n\n  "
                << in_passage(document_of(example, answer.document), answer.bytes) << "\n\n"
                << source(answer, ", ") << "characters " << answer.start << " to " << answer.end << ", ";
    } else {
      std::cout << "No answer in the passage.\n\n";
    }
    std::cout << "confidence " << decimals(answer.confidence, 2) << '\n';
    if (options.top_k == 1) return;
    std::cout << '\n';
    for (const Candidate& span : answer.spans)
      std::cout << decimals(span.confidence, 2) << "  " << source(span, ": ") << one_line(span.text) << '\n';
  }

 private:
  std::string source(const Candidate& span, const char* after) const {
    return contexts.size() > 1 ? one_line(contexts[span.document]) + after : "";
  }

  static std::string in_passage(std::string_view text, TextRange answer) {
    constexpr std::size_t margin = 100;
    TextRange shown{answer.begin - std::min(answer.begin, margin),
                    std::min(text.size(), answer.end + margin)};
    while (shown.begin < answer.begin && !is_word_boundary(text, shown.begin)) ++shown.begin;
    while (shown.end > answer.end && !is_word_boundary(text, shown.end)) --shown.end;
    const bool more_before = shown.begin > 0;
    const bool more_after = shown.end < text.size();
    shown = trim(text, shown);
    const auto part = [&](std::size_t begin, std::size_t end) {
      return one_line(text.substr(begin, end - begin));
    };
    const bool terminal = isatty(STDOUT_FILENO) != 0;
    return concat(more_before ? "..." : "", part(shown.begin, answer.begin), terminal ? "\033[1m[" : "[",
                  part(answer.begin, answer.end), terminal ? "]\033[0m" : "]", part(answer.end, shown.end),
                  more_after ? "..." : "");
  }
};

}  // namespace legere::cli
