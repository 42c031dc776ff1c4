// The manual's code: its C++ compiles, the guide's policies work, and its commands and data samples run.
#include <atomic>
#include <iostream>
#include <regex>

#include "model/tiny_models.hpp"
#include "program/shell.hpp"

namespace legere::manual {

// What the manual's blocks take as given.
extern const std::string text;
extern const std::vector<SpanExample> requests, train, dev;
extern const Pipeline<Roberta<>, Span> reader;
extern Pipeline<Roberta<>, Span> model;
extern std::atomic<bool> stop;
bool late();
void reply(const std::string&);
inline const std::filesystem::path tiny = test::tiny("bert");
inline const std::vector<ClozeExample> few = test::tiny_cloze();

#include <blocks.hpp>

}  // namespace legere::manual

namespace legere::test {
namespace {

/// Of the README and every page.
std::vector<std::string> blocks_in(const std::string& language) {
  const std::filesystem::path root = fixture("../..");
  std::vector<std::filesystem::path> pages{std::filesystem::directory_iterator(root / "docs"), {}};
  pages.push_back(root / "README.md");
  std::vector<std::string> blocks;
  for (const auto& page : pages) {
    const std::string text = page.extension() == ".md" ? read_file(page) : "";
    const std::string fence = "```" + language + "\n";
    for (std::size_t at = 0; (at = text.find(fence, at)) != std::string::npos;) {
      at += fence.size();
      blocks.push_back(text.substr(at, text.find("```", at) - at));
    }
  }
  return blocks;
}

/// Ten questions on different passages.
std::string stand_in_data(bool span) {
  const std::string lines = read_file(fixture(span ? "models/span.jsonl" : "models/cloze.jsonl"));
  std::string all;
  for (int i = 0; i < 10; ++i) {
    Json record = Json::parse(lines.substr(0, lines.find('\n')));
    record[span ? "context" : "article"].get_ref<std::string&>() += concat(" ", i);
    all += record.dump() + '\n';
  }
  return all;
}

/// Makes a tiny model or file for each that the command names and no earlier command has made.
void make_stand_ins(const Shell& shell, const std::string& command) {
  static const std::regex named(R"re(--(model|data|dev|tune|docs|context|warm-up-data) ([^ "]+))re");
  for (std::sregex_iterator each(command.begin(), command.end(), named), end; each != end; ++each) {
    const std::string name = (*each)[2];
    const std::filesystem::path path = shell / name;
    if (std::filesystem::exists(path)) continue;
    std::filesystem::create_directories(path.parent_path());
    if ((*each)[1] == "model") {
      std::filesystem::copy(tiny("electra"), path);
    } else {
      write_file(path, stand_in_data(!name.contains(".jsonl")));
    }
  }
}

void make_news(const Shell& shell) {
  std::filesystem::create_directory(shell / "bbc");
  std::string table = "title,text\n";
  for (const std::string word :
       {"storm", "strike", "ferry", "prize", "garden", "harbour", "market", "bridge"})
    table += concat("The ", word, " of the year,The ", word, " was a fine ", word, ".\n");
  write_file(shell / "cnn_dailymail.csv.gz", table);
  write_file(shell / "bbc/1.txt", "The flood of the year\nThe flood came.");
  write_file(shell / "en_ewt-ud-dev.conllu", "1\tstorm\t_\tNOUN\t_\t_\t_\t_\t_\t_\n");
}

}  // namespace

TEST_CASE("the guide's policies pass their checks") {
  REQUIRE(manual::blocks_to_run.size() >= 4);
  for (const auto block : manual::blocks_to_run) CHECK_NOTHROW(block());
}

TEST_CASE("the manual's commands run, on tiny stand-ins for their models and files") {
  std::size_t count = 0;
  for (const std::string& block : blocks_in("sh")) {
    const Shell legere;
    make_news(legere);
    make_stand_ins(legere, "--model deepset/roberta-base-squad2");
    std::istringstream lines(std::regex_replace(block, std::regex(R"(\\\n| +#.*|\$DATA/)"), ""));
    std::string before;
    for (std::string line; std::getline(lines, line); before = line) {
      const std::string_view program = "build/legere ";
      if (!line.starts_with(program) || line == before) continue;  // A repeat stands for resuming.
      make_stand_ins(legere, line);
      const Outcome outcome = legere(line.substr(program.size()));
      CAPTURE(line, outcome.error);
      CHECK(outcome.code == 0);
      ++count;
    }
  }
  CHECK(count > 20);
}

TEST_CASE("the manual's samples of data are sound") {
  const Shell legere;
  for (const char* language : {"json", "csv"}) {
    REQUIRE_FALSE(blocks_in(language).empty());
    for (const std::string& block : blocks_in(language)) {
      write_file(legere / "sample", block);
      CAPTURE(block);
      CHECK(legere("check --data sample").code == 0);
    }
  }
}

}  // namespace legere::test
