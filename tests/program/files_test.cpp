// Users' files: checking them, streaming them, and the limits on time and memory that they meet.
#include <sys/resource.h>
#include <sys/stat.h>

#include <functional>

#include "shell.hpp"

namespace legere::test {
namespace {

#ifdef __SANITIZE_ADDRESS__
// The sanitizer reserves terabytes of addresses, and holds freed memory back unless told not to.
const std::string capped = "ASAN_OPTIONS=hard_rss_limit_mb=1000:quarantine_size_mb=0 timeout 900";
#else
const std::string capped = "ulimit -v 2000000 && OMP_NUM_THREADS=1 timeout 120";
#endif

/// The largest of any run so far.
double peak_megabytes() {
  rusage usage{};
  getrusage(RUSAGE_CHILDREN, &usage);
  return usage.ru_maxrss / 1e3;
}

const std::string shifted_labels =
    R"({"id": "a", "context": "😀 Bees visit.", "question": "Who?", "answer": "Bees", "answer_start": 3}
{"id": "a", "context": "😀😀 Bees or Bees.", "question": "Who?", "answer": "Bees", "answer_start": 5}
{"id": "c", "context": "Bees visit the garden in May.", "question": "What?", "answer": "visit the garden in May"}
)";

}  // namespace

TEST_CASE("check lists every bad label, and the unit that would make all fit") {
  const Shell legere;
  write_file(
      legere / "d.jsonl",
      shifted_labels + R"({"id": "d", "context": "a", "question": "q", "answer": "a", "answer_start": -1})");
  const Outcome outcome = legere("check --json --data d.jsonl");
  CHECK(outcome.code == 1);
  const Json report = outcome.lines().at(0)["data"];
  CHECK(report["examples"] == 4);
  CHECK(report["repeated_ids"] == Json{"a"});
  CHECK(report["all_offsets_fit"] == "--offsets utf-16");
  REQUIRE(report["faults"].size() == 3);
  CHECK_THAT(report["faults"][0].get<std::string>(),
             ContainsSubstring("d.jsonl:4: example \"d\": \"answer_start\""));
  CHECK_THAT(legere("check --data d.jsonl").out,
             ContainsSubstring("expected \"Bees\" at 3 but found \"ees \""));

  write_file(legere / "d.jsonl", shifted_labels);
  CHECK(legere("check --data d.jsonl --offsets utf-16").code == 0);
  CHECK_THAT(legere("check --data d.jsonl --repair-offsets").error,
             ContainsSubstring("repaired 1 offsets\nlegere: 1 example has"));
  const std::string train = "train --model models/bert --data d.jsonl --max-steps 1 --out o";
  check_refusal(legere(train), 1, "d.jsonl: example \"a\": expected \"Bees\" at 3");
  CHECK(legere(train + " --offsets utf-16").code == 0);
}

TEST_CASE("check finds what train gives away of dev, and what a model's limits cost") {
  const Shell legere;
  write_file(legere / "dev.csv",
             "id,context,question,answer\n"
             "same,Bees visit the garden in May. The keeper takes the honey in August.,Who visits?,Bees\n"
             "asked,Birds sing.,Who sings?,Birds\n"
             "long,a b c d e f g h i," +
                 std::string(200, '?') + ",b c d e f g h i\n");
  const std::string check = "check --json --data models/span.jsonl --dev dev.csv --model models/bert";
  const Json dev = legere(check + " --max-answer-length 6").lines().at(0)["dev"];
  CHECK(dev["shared_passages"] == Json{"same"});
  CHECK(dev["shared_questions"] == Json::array({"same", "asked"}));
  CHECK(dev["shared_examples"] == Json{"same"});
  CHECK(dev["cut_questions"] == 1);
  CHECK_THAT(dev["best_exact"].get<double>(), WithinAbs(200.0 / 3, 1e-9));
  CHECK_THAT(dev["best_f1"].get<double>(), WithinAbs((200 + 100 * 12.0 / 14) / 3, 1e-9));
  CHECK(legere(check + " --no-answer on").lines().at(0)["data"]["best_exact"] == 100);
  const Json truncated =
      legere(check + " --no-answer on --long-input truncate --max-length 60").lines().at(0)["data"];
  CHECK(truncated["cut_passages"] == 1);
  CHECK(truncated["best_exact"] < 67);

  write_file(legere / "c.csv",
             "article,question,option_0,option_1,label\nx,@placeholder,a,a,1\nx,@placeholder,a,b,1\nx,none,a,"
             "b,1\nx,@placeholder,a,b,\n");
  const Json cloze = legere("check --json --data c.csv --model models/bert").lines().at(0)["data"];
  CHECK(cloze["equal_options"] == Json{"0"});
  CHECK(cloze["faults"].size() == 1);
  CHECK_THAT(cloze["best_accuracy"].get<double>(), WithinAbs(100.0 / 3, 1e-9));
}

TEST_CASE("a malformed example gets a line that says so, the others their results, and the exit code is 1") {
  const Shell legere;
  const std::string good = read_file(fixture("models/cloze.jsonl"));
  write_file(
      legere / "d.jsonl",
      good + R"({"id": "x", "article": "a", "question": "no blank", "options": ["a", "b"], "label": 0})");
  const Outcome outcome = legere("predict --model models/bert --data d.jsonl --out p");
  check_refusal(outcome, 1,
                "d.jsonl: example \"x\": the question has no @placeholder (1 of 3 examples failed");
  CHECK(read_file(legere / "p") ==
        legere("predict --model models/bert --data models/cloze.jsonl").out +
            R"({"id":"x","error":"example \"x\": the question has no @placeholder"})"
            "\n");
  CHECK(legere("eval --json --data d.jsonl --predictions p").lines().at(0)["missing"] == 1);
  check_refusal(legere("predict --model models/bert --data d.jsonl --format recam"), 1, "example \"x\"");
}

TEST_CASE("predict answers each line of a pipe before the next is written") {
  const Shell legere;
  write_file(legere / "talk", R"sh(mkfifo questions answers
    "$@" <questions >answers &
    exec 3>questions 4<answers
    while read -r line; do printf '%s\n' "$line" >&3; read -r answer <&4; printf '%s\n' "$answer"; done <models/span.jsonl
    exec 3>&-
    wait $!)sh");
  const Outcome outcome = legere("predict --model models/bert --data -", "timeout 60 sh talk");
  CHECK(outcome.code == 0);
  CHECK(outcome.lines().size() == 3);
  CHECK(outcome.lines().at(2)["id"] == "2");
}

TEST_CASE(
    "a stream that breaks, or is ended by a signal, leaves the output file as it was and nothing beside it") {
  const Shell legere;
  std::filesystem::create_directory(legere / "out");
  write_file(legere / "out/p", "before");
  const std::string predict = "predict --model models/bert --data - --out out/p";
  check_refusal(legere(predict, R"sh(sh -c '(cat models/span.jsonl; sleep 1; echo {) | "$0" "$@"')sh"), 1,
                "not JSON");
  CHECK(legere(predict, R"sh(sh -c '(cat models/span.jsonl; sleep 2) | timeout 1 "$0" "$@"')sh").code == 124);
  CHECK(read_file(legere / "out/p") == "before");
  CHECK(std::distance(std::filesystem::directory_iterator(legere / "out"), {}) == 1);
}

TEST_CASE("memory grows neither with a file's lines nor with a document's windows") {
  const Shell legere;
  const std::string predict = "predict --model models/bert --threads 1 --device cpu --out p --data - ";
  const auto from = [](const std::string& command) {
    return concat(capped, " sh -c '", command, R"( | "$0" "$@"')");
  };
  write_file(legere / "line",
             Json{{"question", "Who?"}, {"context", "Bees."}, {"notes", std::string(20'000, 'x')}}.dump());
  REQUIRE(legere(predict, from("yes \"$(cat line)\" | head -n 1000")).code == 0);
  const double few_lines = peak_megabytes();
  REQUIRE(legere(predict, from("yes \"$(cat line)\" | head -n 10000")).code == 0);
  CHECK(std::ranges::count(read_file(legere / "p"), '\n') == 10'000);
  CHECK(peak_megabytes() < few_lines + 20);  // The lines add 180 MB.

  write_file(legere / "long", Json{{"question", "Who?"}, {"context", repeated("a ", 1'000'000)}}.dump());
  REQUIRE(legere(predict + "--overlap 0", from("cat long")).code == 0);
  const double few_windows = peak_megabytes();
  CHECK(few_windows < few_lines + 150);
  REQUIRE(legere(predict + "--overlap 36", from("cat long")).code == 0);
  CHECK(peak_megabytes() < few_windows + 5);  // Twice the windows.
}

TEST_CASE(
    "a checkpoint that is cut, or claims too much, is refused by its file within a cap on memory and time") {
  const Shell legere;
  const auto check_refused = [&](const std::string& file,
                                 const std::function<void(const std::filesystem::path&)>& damage,
                                 const std::string& cause) {
    std::filesystem::remove_all(legere / "m");
    std::filesystem::copy(fixture("models/bert"), legere / "m");
    damage(legere / "m" / file);
    for (const char* command : {"predict", "train --out o"})
      check_refusal(legere(concat(command, " --device cpu --model m --data models/span.jsonl"), capped), 1,
                    cause);
  };
  for (const std::string file :
       {"config.json", "legere.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"}) {
    CAPTURE(file);
    const auto write = [](const std::string& bytes) {
      return [bytes](const auto& path) { write_file(path, bytes); };
    };
    check_refused(file, write(R"({"model": {"vo)"), file);
    check_refused(file, write("{\"a\":" + std::string(1'000'000, '[') + std::string(1'000'000, ']') + "}"),
                  file);
    check_refused(
        file,
        [](const auto& path) {
          write_file(path, "{}");
          std::filesystem::resize_file(path, std::uintmax_t{1} << 34);
        },
        file);
    check_refused(
        file,
        [](const auto& path) {
          std::filesystem::remove(path);
          mkfifo(path.c_str(), 0600);
        },
        file);
  }
  for (const char* size : {"vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings",
                           "type_vocab_size", "num_hidden_layers"}) {
    CAPTURE(size);
    check_refused(
        "config.json",
        [&](const auto& path) {
          Json config = read_json(path);
          config[size] = 12'000'000;
          write_json(path, config);
        },
        "m/");
  }
}

}  // namespace legere::test
