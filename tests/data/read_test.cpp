#include "legere/data/read.hpp"

#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <fstream>
#include <random>

#include "data/samples.hpp"
#include "support/catch.hpp"

using namespace legere;
using test::replaced;
using test::SampleFile;

namespace {

using Answers = std::vector<GoldAnswer>;

const std::string cloze_lines =
    R"({"article": "Tea, \"hot\": {très} [bon]\\", "question": "It is @placeholder .", "option_0": "good", "option_1": "16", "label": 1}
{"id": "b", "article": "雨", "question": "@placeholder falls", "option_0": "x", "option_1": "y", "option_2": "rain"}
)";
const std::vector<ClozeExample> cloze_expected{
    {"0", "It is @placeholder .", "Tea, \"hot\": {très} [bon]\\", {"good", "16"}, 1},
    {"b", "@placeholder falls", "雨", {"x", "y", "rain"}, std::nullopt}};

const std::string nested_squad = read_file(test::fixture("data/squad.json"));
const std::vector<SpanExample> span_expected{
    {"a", "Who was paid?", "Zoë paid Ann.", Answers{{"Ann", 9}, {"Ann.", 9}}},
    {"7", "When?", "Zoë paid Ann.", Answers{}}};

std::vector<ClozeExample> cloze_of(std::string_view text) { return read_cloze(SampleFile(text).path()); }
std::vector<SpanExample> span_of(std::string_view text) { return read_span(SampleFile(text).path()); }

std::optional<Answers> answers_of(const std::string& fields) {
  return span_of(R"({"question": "q", "context": "c")" + fields + "}").at(0).answers;
}

std::string gzipped(std::string_view text) {
  const SampleFile file("");
  gzFile stream = gzopen(file.path().c_str(), "wb");
  gzwrite(stream, text.data(), static_cast<unsigned>(text.size()));
  gzclose(stream);
  return read_file(file.path());
}

}  // namespace

TEST_CASE("a cloze file reads the same however it was saved") {
  const std::string bom = "\xEF\xBB\xBF";
  const std::vector<std::string> texts{
      cloze_lines,
      bom + cloze_lines,
      replaced(cloze_lines, "\n", "\r\n"),
      replaced(cloze_lines, "\n", "\r"),
      replaced(cloze_lines, "\n", "\n \n\n"),
      replaced(cloze_lines, "\n", "\n" + bom),
      cloze_lines.substr(0, cloze_lines.size() - 1),
      "[" + replaced(cloze_lines, "\n{", ",\n{") + "]",
      replaced(cloze_lines, ", \"option", ",\n  \"option"),
      gzipped(cloze_lines),
      gzipped(cloze_lines.substr(0, 50)) + gzipped(cloze_lines.substr(50)),
      replaced(cloze_lines, "\"16\"", "16"),
      replaced(cloze_lines, ": 1}", ": \"1\"}"),
      replaced(cloze_lines, ": 1}", R"(: 1.0, "option_2": null, "option_notes": 3, "data": [{}]})"),
      replaced(cloze_lines, "\"rain\"", R"("rain", "label": -1)"),
      replaced(cloze_lines, "article", "context"),
      replaced(replaced(cloze_lines, "question", "QUESTION"), "label", "Label"),
      replaced(cloze_lines, R"("option_0": "good", "option_1": "16")", R"("options": ["good", 16])")};
  for (const std::string& text : texts) {
    CAPTURE(text);
    CHECK(cloze_of(text) == cloze_expected);
  }
}

TEST_CASE("options keep their numeric order past ten") {
  Json record{{"article", "a"}, {"question", "q"}, {"label", 11}};
  std::vector<std::string> options;
  for (int i = 0; i < 12; ++i) record[concat("option_", i)] = options.emplace_back(concat("word ", i));
  CHECK(cloze_of(record.dump()).at(0).options == options);
}

TEST_CASE("nested and flat SQuAD give the same examples, with one copy of each passage") {
  const std::string first =
      R"({"id": "a", "context": "Zoë paid Ann.", "question": "Who was paid?", "answers": {"text": ["Ann", "Ann."], "answer_start": [9, "9"]}})";
  const std::string second =
      R"({"id": 7.0, "context": "Zo\u00eb paid Ann.", "question": "When?", "answers": {"text": [], "answer_start": []}})";
  for (const std::string& text :
       {nested_squad, first + "\n" + second, "{\"data\": [" + first + "," + second + "]}"}) {
    const auto examples = span_of(text);
    REQUIRE(examples == span_expected);
    CHECK(examples[0].context.view().data() == examples[1].context.view().data());
  }
}

TEST_CASE("unlabelled is never taken for unanswerable") {
  CHECK(!answers_of(""));
  CHECK(!answers_of(R"(, "answers": null)"));
  CHECK(!answers_of(R"(, "answers": [], "is_impossible": false)"));
  CHECK(answers_of(R"(, "answers": [])") == Answers{});
  CHECK(answers_of(R"(, "is_impossible": true)") == Answers{});
  CHECK(answers_of(R"(, "is_impossible": true, "answers": [{"text": "", "answer_start": -1}])") == Answers{});
  CHECK(!answers_of(R"(, "answer": "")"));
  CHECK(!answers_of(R"(, "answer": true)"));
  CHECK(answers_of(R"(, "answers": ["c", 3])") == Answers{{"c"}, {"3"}});
  CHECK(answers_of(R"(, "answers": {"text": ["c"]})") == Answers{{"c"}});
}

TEST_CASE("MRQA's detected answer comes first, as the passage spells it") {
  const std::string original = read_file(test::fixture("data/mrqa.jsonl"));
  const std::string exported =
      R"({"qid": "q1", "context": "Ann or Bo, or Bo", "question": "Who?", "answers": ["Ann", "Bo"],
    "detected_answers": {"text": ["Bo"], "char_spans": [{"start": [14], "end": [15]}]}})";
  for (const std::string& text :
       {original, exported, replaced(original, R"("text": "Bo")", R"("text": "bo")")})
    CHECK(span_of(text) ==
          std::vector<SpanExample>{{"q1", "Who?", "Ann or Bo, or Bo", Answers{{"Bo", 14}, {"Ann"}}}});
}

TEST_CASE("what datasets and pandas export reads as the JSON lines that it was made from") {
  int files = 0;
  for (const auto& entry : std::filesystem::directory_iterator(test::fixture("data/exported"))) {
    const std::string name = entry.path().filename().string();
    CAPTURE(name);
    CHECK((read_examples(entry.path()) ==
           read_examples(test::fixture("data/" + name.substr(0, name.find('_')) + ".jsonl"))));
    ++files;
  }
  CHECK(files == 13);
}

TEST_CASE("a spreadsheet's table reads as JSON lines do") {
  const std::string table =
      "id,article,question,option_0,option_1,option_2,label\n"
      "0,\"Tea, \"\"hot\"\": {très} [bon]\\\",It is @placeholder .,good,16,,1\n"
      "b,雨,@placeholder falls,x,y,rain,\n";
  const std::string header = table.substr(0, table.find('\n') + 1);
  for (const std::string& text :
       {table, "\xEF\xBB\xBF" + replaced(table, "\n", "\r\n"), gzipped(table), "My; export\n,,\n" + table,
        replaced(replaced(table, "option_", "Option "), "question", "QUESTION"),
        replaced(table, "\nb,", "\n" + header + "b,"),
        replaced(replaced(table, "\n0,", "\n0.0,"), ",,1", ", ,1.0"), replaced(table, "\n0,", "\n,"),
        replaced(replaced(table, ",", ", "), "Tea,  ", "Tea, ")}) {
    CAPTURE(text);
    CHECK(cloze_of(text) == cloze_expected);
  }
  const auto answers_in = [](const std::string& columns, const std::string& cells) {
    return span_of("context\tquestion\t" + columns + "\nc 3\tq\t" + cells).at(0).answers;
  };
  CHECK(answers_in("Answer\tAnswer Start", "3\t2") == Answers{{"3", 2}});
  CHECK(answers_in("answer_text", "[3]") == Answers{{"[3]"}});
  CHECK(answers_in("answers", R"(["c", "3"])") == Answers{{"c"}, {"3"}});
  CHECK(answers_in("answer\tis_impossible", "\tTRUE") == Answers{});
  CHECK(!answers_in("answer\tanswer_start", "\t"));
}

TEST_CASE("JSON lines come in pieces that join to the whole, with their positions and lines") {
  std::string text;
  for (int i = 0; i < 3000; ++i) text += cloze_lines;
  const SampleFile file(GENERATE(false, true) ? gzipped(text) + std::string(3, '\0')
                                              : replaced(text, ", \"opt", ",\n\"opt"));
  ExampleReader reader(file.path());
  std::vector<ClozeExample> joined;
  int pieces = 0;
  for (; const auto piece = reader.next(1); ++pieces)
    std::ranges::copy(std::get<0>(*piece), std::back_inserter(joined));
  CHECK(pieces > 5);
  CHECK((joined == read_cloze(file.path())));

  const auto read_pieces = [](const std::string& all) {
    for (ExampleReader each(SampleFile(all).path()); each.next(1);) continue;
  };
  CHECK_THROWS_WITH(read_pieces(text + "\xE9"), ContainsSubstring(":6001: the text is not UTF-8"));
  CHECK_THROWS_WITH(read_pieces(text + "{\"a\n" + text), ContainsSubstring(":6001: not JSON"));
}

TEST_CASE("a reader that is asked to tells of each bad question, and keeps the others in their places") {
  std::vector<std::string> faults;
  const SampleFile file("{}\n" + replaced(cloze_lines, ": 1}", ": 2}") + cloze_lines);
  const auto examples =
      std::get<0>(ExampleReader(file.path(), {}, [&](const std::string& fault) { faults.push_back(fault); })
                      .next()
                      .value());
  REQUIRE(faults.size() == 2);
  CHECK_THAT(faults[1], ContainsSubstring(":2: example \"1\": the label is 2"));
  REQUIRE(examples.size() == 3);
  CHECK(examples[1].id == "3");
}

TEST_CASE("the task is found from the data") {
  CHECK(read_examples(SampleFile(cloze_lines).path()) == Examples(cloze_expected));
  CHECK(read_examples(SampleFile(nested_squad).path()) == Examples(span_expected));
  CHECK_THROWS_WITH(cloze_of(nested_squad), ContainsSubstring("sample: not cloze data"));
  CHECK_THROWS_WITH(span_of(cloze_lines), ContainsSubstring("sample: not span data"));
}

TEST_CASE("a dash is standard input") {
  const SampleFile file(gzipped(cloze_lines));
  const int saved = dup(STDIN_FILENO);
  const int opened = open(file.path().c_str(), O_RDONLY);
  dup2(opened, STDIN_FILENO);
  CHECK(read_cloze("-") == cloze_expected);
  CHECK_THROWS_WITH(read_cloze("-"), "standard input: holds no examples");
  dup2(saved, STDIN_FILENO);
  close(saved);
  close(opened);
}

TEST_CASE("a bad data file is refused with its line and the cause") {
  const auto edit = [](std::string_view from, std::string_view to) {
    return replaced(cloze_lines, from, to);
  };
  const std::vector<std::pair<std::string, std::string>> cases{
      {" \n", ": holds no examples"},
      {edit("雨", "\xE9t\xE9"), ":2: the text is not UTF-8"},
      {edit("\"rain\"}", "\"rain\""), ":3: not JSON"},
      {edit(": 1}", ": 1"), "(in the value that starts on line 1)"},
      {edit("\"x\"", "x"), ":2: not JSON at 'x, \"option_1"},
      {edit(": 1}", ": 1e999}"), ":1: a number is too large"},
      {"[" + cloze_lines, ":2: not JSON"},
      {"id,question\n1,Who?", ":2: example \"1\": no \"context\" field"},
      {"// Notes\n" + cloze_lines, ":1: neither JSON nor a table"},
      {"id,context,question\n1,c,q\nTotal,,", ":3: the row has neither a question nor a passage"},
      {"id,query\n1,Who?", ":1: neither JSON nor a table with a \"question\" column"},
      {"context,question,options\nc,q,\"['a', 'b]\"", ":2: \"options\": a quotation is never closed"},
      {"context,question,options\nc,q,['a' ... 'b']", ":2: \"options\": parse error"},
      {"context,question,options\nc,q," + std::string(99, '['), "nested more than 64 levels deep"},
      {gzipped(cloze_lines) + "tail", ": the gzip data is damaged"},
      {cloze_lines + "3", ":3: expected a JSON object but found 3"},
      {edit(": 1}", ": 2}"), ":1: example \"0\": the label is 2 but the 2 options count from 0"},
      {edit(": 1}", ": 0.5}"), ":1: example \"0\": \"label\" should be a whole number from 0, not 0.5"},
      {edit("option_2", "option_3"), ":2: example \"b\": there is \"option_3\" but no \"option_2\""},
      {edit("\"雨\"", "[]"), ":2: example \"b\": \"context\" should be text, not array"},
      {edit("article", "text"), ":1: example \"0\": no \"context\" field"},
      {edit("question", "query"), ":1: no \"question\" field"},
      {cloze_lines + nested_squad, ":3: questions with and without options are mixed"},
      {replaced(nested_squad, "context", "body"), "example \"a\": no \"context\" field"},
      {replaced(nested_squad, ": 9", ": -1"), "example \"a\": \"answer_start\" should be a whole number"},
      {replaced(nested_squad, "false", "true"), "example \"a\": \"is_impossible\" is true, yet there are"},
      {std::string(1'000'000, '['), ":1: nested more than 64 levels deep"},
      {gzipped(cloze_lines).substr(0, 90), ": the gzip data is damaged or cut short"}};
  for (const auto& [text, message] : cases) {
    const SampleFile file(text);
    CHECK_THROWS_WITH(read_examples(file.path()),
                      ContainsSubstring(file.path().string() + ":") && ContainsSubstring(message));
  }
  const test::TemporaryFolder folder;
  CHECK_THROWS_WITH(read_examples(folder / "absent"), ContainsSubstring("absent: cannot open: No such file"));
  CHECK_THROWS_WITH(read_examples(folder.path()), ContainsSubstring("cannot read: Is a directory"));
}

TEST_CASE("a damaged data file gives examples or one line that names it") {
  std::mt19937 random(1);
  const std::string_view marks = "{}[]\",:\\\n 0n";
  const test::TemporaryFolder folder;
  int refused = 0;
  for (int round = 0; round < 600; ++round) {
    std::string text = round % 2 == 0 ? cloze_lines : nested_squad;
    const std::size_t at = random() % text.size();
    const std::size_t cut = random() % 8;
    text.replace(at, cut, 1, marks[random() % marks.size()]);
    std::ofstream(folder / "damaged") << text;
    CAPTURE(text);
    try {
      read_examples(folder / "damaged");
    } catch (const Error& error) {
      ++refused;
      REQUIRE_THAT(error.what(), ContainsSubstring("damaged:") && !ContainsSubstring("\n"));
    }
  }
  CHECK(refused > 300);
}

TEST_CASE("a passage keeps its line ends and loses its byte-order mark") {
  CHECK(read_text(SampleFile(gzipped("\xEF\xBB\xBFun\r\ndeux é\n")).path()) == "un\r\ndeux é\n");
  CHECK(read_text(SampleFile("").path()).empty());
  CHECK_THROWS_WITH(read_text(SampleFile(gzipped(std::string(3 << 20, ' '))).path(), 2 << 20),
                    ContainsSubstring("larger than the limit of 2 MiB"));
}
