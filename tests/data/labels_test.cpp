#include "legere/data/labels.hpp"

#include "support/catch.hpp"

using namespace legere;

namespace {
TextRange located(const char* context, const char* answer, std::optional<std::size_t> start = std::nullopt) {
  return locate_answer({.id = "q1", .context = context, .answers = std::vector<GoldAnswer>{{answer, start}}});
}
}  // namespace

TEST_CASE("shared text behaves as a string") {
  const SharedText text = std::string("passage");
  CHECK(text == "passage");
  CHECK(std::string("passage") == text);
  CHECK(text != SharedText("other"));
  CHECK(SharedText().empty());
  CHECK(concat(text, text.size(), text.substr(4)) == "passage7age");
}

TEST_CASE("an answer's code points become bytes") {
  CHECK(located("cat", "cat", 0) == TextRange{0, 3});
  CHECK(located("é😀 猫 猫", "猫", 5) == TextRange{11, 14});
  CHECK(located("é😀 猫", "猫") == TextRange{7, 10});
}

TEST_CASE("a shifted label is reported with its likely cause") {
  CHECK_THROWS_WITH(
      located("a cat\nsat", "cat", 3),
      "example \"q1\": expected \"cat\" at 3 but found \"at\\n\"; the answer first occurs at 2");
  CHECK_THROWS_WITH(located("éé cat", "cat", 5), ContainsSubstring("count bytes"));
  CHECK_THROWS_WITH(located("😀 cat", "cat", 3), ContainsSubstring("count UTF-16 units"));
  CHECK_THROWS_WITH(located("a\r\nb\r\ncat", "cat", 4), ContainsSubstring("each CRLF as one"));
  CHECK_THROWS_WITH(located("a\nb\ncat", "cat", 6), ContainsSubstring("each line break as a CRLF"));
  CHECK_THROWS_WITH(located("cat", "dog", 99),
                    ContainsSubstring("the end of the passage; the answer is not in"));
}

TEST_CASE("an answer that cannot be placed is refused") {
  CHECK_THROWS_WITH(located("aaa", "aa"), ContainsSubstring("more than once"));
  CHECK_THROWS_WITH(located("cat", "dog"), ContainsSubstring("not in the passage"));
  CHECK_THROWS_WITH(located("a cat", " ", 1), ContainsSubstring("blank"));
  CHECK_THROWS_WITH(locate_answer({.id = "q1"}), ContainsSubstring("has no answer"));
}

TEST_CASE("every answer of an example must stand at its start") {
  CHECK_THROWS_WITH(
      locate_answer({.context = "a cat", .answers = std::vector<GoldAnswer>{{"cat", 2}, {"a cat", 1}}}),
      ContainsSubstring("expected \"a cat\" at 1"));
}

TEST_CASE("the unit in which all offsets fit is found, and converted on request") {
  const std::string text = "é😀\r\ncat\ncat";
  const std::vector<std::pair<OffsetUnit, std::size_t>> starts{{OffsetUnit::code_points, 8},
                                                               {OffsetUnit::utf16, 9},
                                                               {OffsetUnit::bytes, 12},
                                                               {OffsetUnit::crlf_as_one, 7},
                                                               {OffsetUnit::newline_as_two, 10}};
  for (const auto& [unit, start] : starts) {
    std::vector<SpanExample> examples{{.context = text, .answers = std::vector<GoldAnswer>{{"cat", start}}},
                                      {}};
    CHECK(fitting_offset_unit(examples) == unit);
    convert_offsets(examples, unit);
    CHECK(examples[0].answers->front().start == 8U);
    examples.push_back({.context = "cat", .answers = std::vector<GoldAnswer>{{"cat", 1}}});
    CHECK(!fitting_offset_unit(examples));
  }
}

TEST_CASE("repair moves a start only to an answer that occurs once") {
  std::vector<SpanExample> examples{
      {.context = "é dog, cat, cat",
       .answers = std::vector<GoldAnswer>{{"dog", 0}, {"cat", 0}, {"cat", 12}, {"owl", 0}}}};
  CHECK(repair_offsets(examples) == 1);
  CHECK(examples[0].answers == std::vector<GoldAnswer>{{"dog", 2}, {"cat", 0}, {"cat", 12}, {"owl", 0}});
}
