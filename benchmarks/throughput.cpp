// legere's side of a timed comparison. It loads a model and a data set, and then, for each line on standard
// input, does the job once from text through the public API and prints {"seconds", "outputs", "laps"}; laps
// are the times at which each step or single example began and the last ended. The driver can thus give
// legere and a peer their turns in one run. With --tokenize the job is the passages' ids and offsets.
#include <CLI/CLI.hpp>
#include <chrono>
#include <ctime>
#include <iostream>
#include <legere/legere.hpp>
#include <variant>

#include "../cli/device_flags.hpp"

namespace {

using namespace legere;

struct Job {
  std::string model;
  std::string data;
  cli::DeviceFlags where{.device = "cpu"};
  bool train = false;
  bool singly = false;
  bool tokenize = false;
  bool cpu_clock = false;
  int steps = 1;
  int batch_size = 32;

  /// In seconds.
  double now() const {
    if (cpu_clock) return static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  }
};

Json output_of(const Choice& choice) { return choice.logits; }
Json output_of(const Answer& answer) { return {answer.score}; }

auto load(const Job& job, const std::vector<ClozeExample>& /*task*/) {
  return Pipeline<AutoEncoder, Discriminator, Truncate, AnyBackend>::load(job.model, job.where.backend());
}

auto load(const Job& job, const std::vector<SpanExample>& /*task*/) {
  return Pipeline<AutoEncoder, Span, AnyBackend>::load(job.model, job.where.backend(),
                                                       Span{.whole_words = false});
}

template <class Examples>
void serve(const Job& job, const Examples& examples) {
  auto pipeline = load(job, examples);
  std::cout << Json{{"products", pipeline.device().products}} << '\n' << std::flush;
  std::uint64_t turn = 0;
  for (std::string line; std::getline(std::cin, line); ++turn) {
    Json outputs = Json::array();
    std::vector<double> laps;
    const auto elapsed = [&job, start = job.now()] { return job.now() - start; };
    if (job.train) {
      // Each turn shuffles anew, so that batch sizes in tokens recur no more often than in a real run.
      outputs = pipeline
                    .fit(examples, {.epochs = job.steps,
                                    .batch_size = job.batch_size,
                                    .max_steps = job.steps,
                                    .dropout = 0.1,
                                    .seed = turn,
                                    .on_progress = [&](const Progress&) { laps.push_back(elapsed()); }})
                    .losses;
    } else if (job.singly) {
      laps.push_back(0);
      for (const auto& example : examples) {
        outputs.push_back(output_of(pipeline.predict(example)));
        laps.push_back(elapsed());
      }
    } else {
      for (const auto& result : pipeline.predict(examples)) outputs.push_back(output_of(result));
    }
    std::cout << Json{{"seconds", elapsed()}, {"outputs", outputs}, {"laps", laps}} << '\n' << std::flush;
  }
}

/// Offsets are turned into code points, as the peer gives them. Each output is [id, begin, end, id, ...].
void serve_tokens(const Job& job, const std::vector<ClozeExample>& examples) {
  const Tokenizer tokenizer = Tokenizer::load(job.model);
  std::cout << Json{{"products", ""}} << '\n' << std::flush;
  for (std::string line; std::getline(std::cin, line);) {
    std::vector<Encoding> encodings(examples.size());
    const double start = job.now();
    cpu::for_rows(std::max(job.where.threads, 1), std::ssize(examples), [&](Index i) {
      encodings[i] = tokenizer.encode(examples[i].context);
      encodings[i].offsets = to_code_points(examples[i].context, encodings[i].offsets);
    });
    const double seconds = job.now() - start;
    std::vector<std::vector<std::size_t>> outputs;
    for (const auto& [ids, offsets] : encodings) {
      auto& own = outputs.emplace_back();
      for (std::size_t i = 0; i < ids.size(); ++i)
        own.insert(own.end(), {static_cast<std::size_t>(ids[i]), offsets[i].begin, offsets[i].end});
    }
    std::cout << Json{{"seconds", seconds}, {"outputs", outputs}} << '\n' << std::flush;
  }
}

}  // namespace

int main(int argc, char** argv) {
  Job job;
  CLI::App app("Runs one job for each line on standard input, and prints its time.");
  app.add_option("--model", job.model)->required();
  app.add_option("--data", job.data)->required();
  job.where.add_to(app);
  app.add_flag("--train", job.train);
  app.add_flag("--singly", job.singly, "Predict one example at a time");
  app.add_flag("--tokenize", job.tokenize, "Only tokenize the passages of a cloze data set");
  app.add_flag("--cpu-clock", job.cpu_clock, "Count processor time, and not elapsed time");
  app.add_option("--steps", job.steps);
  app.add_option("--batch-size", job.batch_size);
  CLI11_PARSE(app, argc, argv);
  if (job.tokenize) {
    serve_tokens(job, read_cloze(job.data));
  } else {
    std::visit([&](const auto& examples) { serve(job, examples); }, read_examples(job.data));
  }
}
