// legere augment: cloze questions from news, as ReCAM's JSON lines.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "legere/augment/augment.hpp"
#include "output.hpp"

namespace legere::cli {

struct Augment {
  static constexpr const char* name = "augment";
  static constexpr const char* summary =
      "Make cloze questions to train on from news articles and their titles";

  std::vector<std::string> data;
  std::string out = "-";
  std::string treebank;
  NewsFields fields;
  AugmentOptions settings;

  void add_to(CLI::App& command) {
    command
        .add_option("--data", data,
                    "Folders of .txt files with the title on line 1, or CSV, TSV or JSON files")
        ->required();
    command.add_option("--out", out, "The file to write (default: standard output)");
    command.add_option("--tagger", treebank,
                       "A CoNLL-U file to learn parts of speech from (default: rules for English)");
    command.add_option("--options", settings.options, "Options in a question, the answer included")
        ->check(whole_number_from(2))
        ->capture_default_str();
    command.add_option("--seed", settings.seed, "Decides the distractors and their order")
        ->capture_default_str();
    command.add_option("--title-field", fields.title,
                       "The field or column with the title (default: a usual name)");
    command.add_option("--text-field", fields.text,
                       "The field or column with the text (default: a usual name)");
  }

  void run(ProgressBar& bar) const {
    Destination destination(out, inputs());
    const Tagger tagger = treebank.empty() ? Tagger() : Tagger(read_conllu(treebank));
    const News news = read_news({data.begin(), data.end()}, fields);
    for (const std::string& cause : news.unreadable) bar.say("left out " + cause);
    AugmentOptions options = settings;
    options.on_progress = bar.callback();
    const Augmented made = augment(news.articles, tagger, options);
    bar.say(account(news, made));
    require(
        !made.examples.empty(), comma_separated(data), ": no question could be made",
        made.without_distractors > 0 ? "; distractors come from other articles, so give more of them" : "");
    std::string lines;
    for (const ClozeExample& example : made.examples) lines += recam_line(example);
    destination.write(lines);
  }

 private:
  std::vector<std::string> inputs() const {
    std::vector<std::string> files{treebank};
    for (const std::string& source : data) {
      files.push_back(source);
      if (!std::filesystem::is_directory(source)) continue;
      for (const auto& file : augmenting::list_news_folder(source).texts)
        files.push_back(std::filesystem::path(file).string());
    }
    return files;
  }

  static std::string account(const News& news, const Augmented& made) {
    std::vector<std::string> left_out;
    const auto mention = [&](const char* what, std::size_t count) {
      if (count > 0) left_out.push_back(concat(what, " ", count));
    };
    mention("duplicates", news.duplicates);
    mention("unreadable files", news.unreadable.size());
    mention("hidden or not .txt", news.other_files);
    mention("no title or no text", news.incomplete);
    mention("no word to blank out", made.without_answer);
    mention("too few distractors", made.without_distractors);
    return concat("questions: ", made.examples.size(),
                  "; left out: ", left_out.empty() ? "nothing" : comma_separated(left_out));
  }

  static std::string recam_line(const ClozeExample& example) {
    OrderedJson line{{"id", example.id}, {"article", example.context.str()}, {"question", example.question}};
    for (std::size_t i = 0; i < example.options.size(); ++i) line[concat("option_", i)] = example.options[i];
    line["label"] = *example.label;
    // An id may be a file's name, which need not be UTF-8.
    return line.dump(-1, ' ', false, OrderedJson::error_handler_t::replace) + '\n';
  }
};

}  // namespace legere::cli
