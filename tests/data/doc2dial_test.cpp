#include "data/samples.hpp"
#include "legere/data/read.hpp"
#include "support/catch.hpp"

using namespace legere;

namespace {

const std::string ferry_documents = read_file(test::fixture("data/doc2dial_documents.json"));

const std::string ferry_dialogues = read_file(test::fixture("data/doc2dial_dialogues.json"));

std::vector<SpanExample> dialogue_examples(std::string_view dialogues,
                                           std::string_view documents = ferry_documents) {
  return read_span(test::SampleFile(dialogues).path(), test::SampleFile(documents).path());
}

}  // namespace

TEST_CASE("a user turn before an agent turn is an example, with its history newest first") {
  const SharedText text = "Café opens. Bikes go free. Dogs pay half.";
  const std::string history = "user: My bike and dog? user: Hello";
  const std::vector<TextRange> spans{{0, 12}, {12, 27}, {27, 41}};
  CHECK(dialogue_examples(ferry_dialogues) ==
        std::vector<SpanExample>{{"d_2",
                                  history,
                                  text,
                                  std::vector<GoldAnswer>{{"Bikes go free. Dogs pay half.", 12}},
                                  {},
                                  spans,
                                  {},
                                  "travel"},
                                 {"d_5",
                                  "user: Cats? agent: More? agent: Yes. " + history,
                                  text,
                                  std::vector<GoldAnswer>{},
                                  {},
                                  spans,
                                  {},
                                  "travel"}});
}

TEST_CASE("a test dialogue asks about its last turn only, in file order and within 100 words") {
  std::string many;
  for (int i = 0; i < 96; ++i) many += " w";
  const auto examples = dialogue_examples(R"({"travel": {"Ferry": [{"dial_id": "z", "turns": [
      {"turn_id": 1, "role": "user", "utterance": "Hi"},
      {"turn_id": 2, "role": "agent", "utterance": "one two three"},
      {"turn_id": 3, "role": "user", "utterance": ")" +
                                          many + R"("}]}],
    "Bus": [{"dial_id": "a", "turns": [{"turn_id": 1, "role": "user", "utterance": "Bikes?"}]}]}})");
  REQUIRE(examples.size() == 2);
  CHECK(examples[0].id == "z_3");
  CHECK(examples[0].question == "user:" + many + " agent: one two");
  CHECK(examples[1] ==
        SpanExample{
            "a_1", "user: Bikes?", "No bikes.", std::nullopt, {}, examples[1].boundaries, {}, "travel"});
}

TEST_CASE("dialogues that do not fit their documents are refused") {
  using test::replaced;
  CHECK_THROWS_WITH(read_span(test::SampleFile(ferry_dialogues).path()),
                    ContainsSubstring("need their documents"));
  CHECK_THROWS_WITH(dialogue_examples(ferry_documents), ContainsSubstring("these are Doc2Dial's documents"));
  CHECK_THROWS_WITH(dialogue_examples(ferry_dialogues, ferry_dialogues),
                    ContainsSubstring("not Doc2Dial's documents"));
  CHECK_THROWS_WITH(dialogue_examples(replaced(ferry_dialogues, "Ferry", "Tram")),
                    ContainsSubstring("has no document \"Tram\" in the domain \"travel\""));
  CHECK_THROWS_WITH(dialogue_examples(replaced(ferry_dialogues, "\"3\"", "\"9\"")),
                    ContainsSubstring(":1: dialogue \"d\": its document has no span \"9\""));
  CHECK_THROWS_WITH(dialogue_examples(replaced(ferry_dialogues, "agent", "bot")),
                    ContainsSubstring("the role \"bot\""));
  CHECK_THROWS_WITH(dialogue_examples(ferry_dialogues, replaced(ferry_documents, "41", "42")),
                    ContainsSubstring(":2: document \"Ferry\": span 3 is outside the text"));
}
