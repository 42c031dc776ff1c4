// Times every feature through the library and through the program, on a short input, a usual one and ten
// times that, and prints a Markdown table. It is for finding what grows faster than its job, or costs far
// more through one interface. docs/performance.md has the method.
#include <CLI/CLI.hpp>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <legere/legere.hpp>

namespace {

using namespace legere;
using Path = std::filesystem::path;

double seconds_of(const std::function<void()>& work) {
  const Stopwatch stopwatch;
  work();
  return stopwatch.seconds();
}

std::string repeated(const std::string& text, int times) {
  std::string all;
  while (times-- > 0) all += text;
  return all;
}

/// Works in the current folder. A scale of 0 is the short input.
class Bench {
 public:
  Bench(Path data, std::string model) : data_(std::move(data)), model_(std::move(model)) {}

  void time_models() const {
    using Cloze = Pipeline<AutoEncoder, Discriminator>;
    using Reader = Pipeline<AutoEncoder, Span>;
    time_pipeline<Cloze>("Discriminator, WindowMin", "");
    time_pipeline<Cloze::with<Truncate>>("Truncate", "--long-input truncate");
    time_pipeline<Cloze::with<UpperAttention>>("UpperAttention", "--long-input upper-attention");
    time_pipeline<Cloze::with<SharedPassage>>("SharedPassage", "--long-input shared-passage");
    time_pipeline<Cloze::with<Ranker>>("Ranker", "--head ranker");
    time_pipeline<Cloze::with<MaskedLm>>("MaskedLm", "--head masked-lm");
    time_training<Cloze::with<BiTempered, RecAdam>>("BiTempered, RecAdam",
                                                    "--loss bi-tempered --optimizer recadam");
    time_training<Cloze::with<AutoDenoise>>("AutoDenoise", "--long-input auto-denoise --o2u-cycle-epochs 1",
                                            AutoDenoise{.o2u = {.cycle_epochs = 1}});
    time_training<Reader::with<GlobalSoftmax>>("GlobalSoftmax", "--long-input global-softmax");
    time_pipeline<Reader>("Span", "");
    const Reader reader = Reader::load("trained");
    const std::string predict = "predict --data question.jsonl --model trained ";
    time_questions<SpanExample>(
        "Predict: 20 disjoint spans", predict + "--top-k 20 --disjoint",
        [&](const auto& examples) { reader.predict(examples, {.top_k = 20, .disjoint = true}); });
    time_questions<SpanExample>("Predict: an ensemble of two", predict + "--model trained",
                                [&](const auto& examples) { Ensemble(reader, reader).predict(examples); });
  }

  void time_data() const {
    const auto file = [&](const char* name) { return read_text(data_ / name); };
    const std::string recam = file("recam/Task_2_dev.jsonl.gz");
    const std::string one_line = recam.substr(0, recam.find('\n'));
    time_reader("ReCAM", recam, one_line);
    time_reader("SQuAD", file("squad/dev-v2.0.json.gz"),
                R"({"context": "Bees visit.", "qas": [{"question": "Who?"}]})");
    std::string table = "article,question,option_0,option_1\n";
    for (const ClozeExample& example : read_cloze(data_ / "recam/Task_2_dev.jsonl.gz")) {
      std::ostringstream cells;
      cells << std::quoted(example.context.str(), '"', '"') << ',' << std::quoted(example.question, '"', '"');
      table += cells.str() + ",a,b\n";
    }
    time_reader("CSV", table, "context,question\nBees visit.,Who?\n");
    std::filesystem::copy(data_ / "doc2dial/doc2dial_doc.json.gz", "documents");
    time_reader("Doc2Dial", file("doc2dial/doc2dial_dial_validation.json.gz"), "", "documents");
    time_results(read_span(data_ / "squad/dev-v2.0.json.gz"), "span");
    time_results(read_cloze(data_ / "recam/Task_2_dev.jsonl.gz"), "cloze");

    const std::vector<Article> articles = read_news({data_ / "news/cnn_dailymail.csv.gz"}).articles;
    time("augment", "augment --data news.jsonl", [&](int scale) {
      std::string lines;
      for (std::size_t i = 0; i < std::max<std::size_t>(20, scale * articles.size()); ++i) {
        const Article& article = articles[i % articles.size()];
        lines += Json{{"title", article.title}, {"text", concat(article.text, " ", i)}}.dump() + '\n';
      }
      write_file("news.jsonl", lines);
      return seconds_of([] { augment(read_news({"news.jsonl"}).articles, Tagger()); });
    });
  }

 private:
  /// `in_library(scale)` writes the files that `command` reads, and gives the library's time for the same.
  static void time(const std::string& feature, const std::string& command,
                   const std::function<double(int)>& in_library) {
    std::cout << "| " << feature << " |";
    for (const int scale : {0, 1, 10}) {
      const double library = in_library(scale);
      std::filesystem::remove_all("out");
      const double program = seconds_of([&] {
        // NOLINTNEXTLINE(bugprone-command-processor): the words are ours, and the paths are in variables.
        if (std::system(concat("\"$LEGERE\" ", command, " >output 2>errors").c_str()) != 0)
          fail(read_file("errors"));
      });
      std::cout << std::fixed << std::setprecision(0) << " " << 1e3 * library << " | " << 1e3 * program
                << " |";
    }
    std::cout << '\n' << std::flush;
  }

  static Json record_of(const ClozeExample& example) {
    return {{"article", example.context.str()},
            {"question", example.question},
            {"options", example.options},
            {"label", *example.label}};
  }

  static Json record_of(const SpanExample& example) {
    Json answers = Json::array();
    for (const GoldAnswer& answer : *example.answers)
      answers.push_back({{"text", answer.text}, {"answer_start", *answer.start}});
    return {{"context", example.context.str()}, {"question", example.question}, {"answers", answers}};
  }

  template <class Example>
  static void write_examples(const Path& file, const std::vector<Example>& examples) {
    std::string lines;
    for (const Example& example : examples) lines += record_of(example).dump() + '\n';
    write_file(file, lines);
  }

  /// One question, on 150 bytes of text, on 1,500 or on 15,000.
  template <class Example>
  std::vector<Example> question(int scale) const {
    const auto all = std::get<std::vector<Example>>(
        read_examples(data_ / (std::is_same_v<Example, SpanExample> ? "squad/dev-v2.0.json.gz"
                                                                    : "recam/Task_2_dev.jsonl.gz")));
    const std::size_t size = std::max(150, 1500 * scale);
    std::string text;
    for (std::size_t i = 0; text.size() < 2 * size; ++i) {
      if (i == 0 || all[i].context != all[i - 1].context) text += all[i].context.str() + " ";
    }
    Example example = all.front();
    example.context = text.substr(0, text.find(' ', size));
    if constexpr (std::is_same_v<Example, SpanExample>)
      example.answers = {{text.substr(0, text.find(' ')), 0}};
    write_examples("question.jsonl", std::vector{example});
    return {example};
  }

  template <class Example, class Work>
  void time_questions(const std::string& feature, const std::string& command, const Work& work) const {
    time(feature, command + " --device cpu", [&](int scale) {
      const std::vector<Example> examples = question<Example>(scale);
      return seconds_of([&] { work(examples); });
    });
  }

  template <class P, class... Settings>
  void time_training(const std::string& feature, const std::string& flags,
                     const Settings&... settings) const {
    const P start = P::load(model_, LoadOptions{.for_training = true}, settings...);
    time_questions<typename P::Example>(
        "Train: " + feature, "train --model \"$MODEL\" --data question.jsonl --epochs 1 --out out " + flags,
        [&](const auto& examples) { P(start).fit(examples, {.epochs = 1}); });
  }

  /// Leaves its model in the folder "trained".
  template <class P>
  void time_pipeline(const std::string& feature, const std::string& flags) const {
    time_training<P>(feature, flags);
    std::filesystem::remove_all("trained");
    std::filesystem::rename("out", "trained");
    const P model = P::load("trained");
    time_questions<typename P::Example>("Predict: " + feature,
                                        "predict --model trained --data question.jsonl",
                                        [&](const auto& examples) { model.predict(examples); });
  }

  /// Without a short text, the whole one stands in.
  void time_reader(const std::string& format, const std::string& whole, const std::string& short_text,
                   const std::string& documents = "") const {
    time("Read and check: " + format, "check --data set --docs '" + documents + "'", [&](int scale) {
      write_file("set",
                 scale == 0 && !short_text.empty() ? short_text : repeated(whole + '\n', std::max(scale, 1)));
      return seconds_of([&] {
        std::visit([](const auto& examples) { audit(examples); }, read_examples("set", documents));
      });
    });
  }

  static Choice made_up_result(const ClozeExample& example) {
    return Choice::from_logits(example.options, {1, 2, 3, 4, 5}, true);
  }

  static Answer made_up_result(const SpanExample& example) {
    const std::string word(example.context.substr(0, example.context.view().find(' ')));
    return {{.text = word, .end = count_code_points(word), .confidence = 0.5}};
  }

  template <class Example>
  void time_results(const std::vector<Example>& usual, const std::string& task) const {
    const auto write = [&](int scale) {
      std::vector<Example> examples;
      std::vector<decltype(made_up_result(usual[0]))> results;
      for (std::size_t i = 0; i < std::max<std::size_t>(1, scale * usual.size()); ++i) {
        examples.emplace_back(usual[i % usual.size()]).id = std::to_string(i);
        results.push_back(made_up_result(examples.back()));
      }
      write_examples("set", examples);
      write_file("lines", predictions_as_text(examples, results));
    };
    const auto read = [] { return std::get<std::vector<Example>>(read_examples("set")); };
    time("Metrics: " + task, "eval --data set --predictions lines", [&](int scale) {
      write(scale);
      return seconds_of([&] { score_file(read(), "lines"); });
    });
    time("Ensemble of saved lines: " + task, "ensemble lines lines --data set", [&](int scale) {
      write(scale);
      return seconds_of([&] {
        const std::vector<Example> examples = read();
        const auto member = [&] { return read_predictions(examples, "lines"); };
        predictions_as_text(examples, combine_all(examples, std::vector{member(), member()}));
      });
    });
  }

  Path data_;
  std::string model_;
};

}  // namespace

int main(int argc, char** argv) {
  Path data;
  Path program = "build/legere";
  std::string model = "sentence-transformers/all-MiniLM-L6-v2";
  bool data_only = false;
  CLI::App app("Times every feature through the library and the program, at three sizes.");
  app.add_option("--data", data, "The folder of public data sets")->required();
  app.add_option("--program", program)->capture_default_str();
  app.add_option("--model", model)->capture_default_str();
  app.add_flag("--data-only", data_only, "Leave out the features that run a model");
  CLI11_PARSE(app, argc, argv);

  model = std::filesystem::absolute(resolve_checkpoint(model)).string();
  setenv("MODEL", model.c_str(), 1);
  setenv("LEGERE", std::filesystem::absolute(program).c_str(), 1);
  const Bench bench(std::filesystem::absolute(data), model);
  const Path work = temporary_sibling(std::filesystem::absolute(program));
  std::filesystem::create_directory(work);
  std::filesystem::current_path(work);
  std::cout << "| Milliseconds | Short: library | program | Usual: library | program | Ten times: library | "
               "program |\n"
               "|---|--:|--:|--:|--:|--:|--:|\n";
  if (!data_only) bench.time_models();
  bench.time_data();
  std::filesystem::remove_all(work);
}
