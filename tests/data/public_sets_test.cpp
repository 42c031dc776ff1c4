// The published data sets, against counts and scores that others obtained.
#include <sstream>

#include "legere/data/labels.hpp"
#include "legere/data/predictions.hpp"
#include "legere/data/read.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"

using namespace legere;

namespace {

std::filesystem::path published(const std::string& name) { return test::public_data() / name; }

std::vector<SpanExample> published_span(const std::string& name) {
  return read_span(published(name), published("doc2dial/doc2dial_doc.json.gz"));
}

const std::string doc2dial_validation = "doc2dial/doc2dial_dial_validation.json.gz";

}  // namespace

TEST_CASE("published predictions get their published scores", "[data]") {
  if (test::public_data().empty()) SKIP("LEGERE_DATA is not set");
  const auto check = [](const std::string& data, const std::string& predictions, std::size_t count,
                        double exact, double f1, double last_digit) {
    CAPTURE(predictions);
    const auto scored = score_file(published_span(data), published(predictions));
    CHECK(scored.metrics.count == count);
    CHECK(scored.unknown == 0);
    CHECK_THAT(scored.metrics.exact, WithinAbs(exact, last_digit / 2));
    CHECK_THAT(scored.metrics.f1, WithinAbs(f1, last_digit / 2));
  };
  check(doc2dial_validation, "doc2dial/sample_prediction_subtask1.json", 3, 33.3333, 38.0952, 1e-4);
  check(doc2dial_validation, "doc2dial/predictions_caire.json.gz", 3972, 65.7351, 77.7739, 1e-4);
  check("squad/dev-v1.1.json.gz", "squad/predictions_v1.1_bert.json.gz", 10570, 86.206, 92.196, 1e-3);
  check("squad/dev-v2.0.json.gz", "squad/predictions_v2.0_bert.json.gz", 11873, 78.742, 81.775, 1e-3);
}

TEST_CASE("Doc2Dial gives the examples of the official rules", "[data]") {
  if (test::public_data().empty()) SKIP("LEGERE_DATA is not set");
  const auto examples = published_span(doc2dial_validation);
  REQUIRE(examples.size() == 3972);
  std::istringstream lines(read_text(published("doc2dial/validation_rc_expected.jsonl.gz")));
  std::string line;
  for (const SpanExample& example : examples) {
    std::getline(lines, line);
    const Json expected = Json::parse(line);
    Json answers = Json::array();
    for (const auto& [text, start] : example.answers.value()) {
      answers.push_back({{"text", text}, {"answer_start", start.value()}});
    }
    REQUIRE(example.id == expected["id"].get<std::string>());
    REQUIRE(example.question == expected["question"].get<std::string>());
    REQUIRE(answers.dump() == expected["answers"].dump());
  }
}

TEST_CASE("Doc2Dial's original files are read", "[data]") {
  if (test::public_data().empty()) SKIP("LEGERE_DATA is not set");
  const std::string folder = "doc2dial/original-layout/";
  const auto examples = read_span(published(folder + "doc2dial_dial_train.json.gz"),
                                  published(folder + "doc2dial_doc.json.gz"));
  REQUIRE(examples.size() == 1);
  CHECK(examples[0].id == "9f44c1539efe6f7e79b02eb1b413aa43_1");
  CHECK(examples[0].answers.value().at(0).text.starts_with("you must report a change of address"));
  CHECK(published_span(folder + "doc2dial_dial_small_validation.json.gz").front() ==
        published_span(doc2dial_validation).front());

  // Most documents of the test-dev dialogues are not among the validation split's, so stand-ins serve.
  const std::filesystem::path test_dev = published(folder + "doc2dial_dial_testdev.json.gz");
  Json documents = Json::parse(read_text(test_dev));
  for (Json& domain : documents) {
    for (Json& document : domain) document = {{"doc_text", "A stand-in."}, {"spans", Json::object()}};
  }
  const test::TemporaryFolder scratch;
  write_json(scratch / "documents.json", {{"doc_data", documents}});
  const auto unlabelled = read_span(test_dev, scratch / "documents.json");
  CHECK(unlabelled.size() == 198);
  CHECK(unlabelled.front().id == "4dd9b7a0e747701ef73ba84052fe2701_7");
  CHECK(!unlabelled.front().answers);
}

TEST_CASE("every label of the public span sets is where it says", "[data]") {
  if (test::public_data().empty()) SKIP("LEGERE_DATA is not set");
  const std::vector<std::pair<std::string, std::size_t>> sets{
      {doc2dial_validation, 3972},       {"squad/dev-v1.1.json.gz", 10570},
      {"squad/dev-v2.0.json.gz", 11873}, {"squad/train-v2.0-part.json.gz", 4719},
      {"squad/xquad.zh.json.gz", 1190},  {"squad/mrqa_newsqa_sample.jsonl.gz", 17}};
  for (const auto& [name, count] : sets) {
    CAPTURE(name);
    const auto examples = published_span(name);
    CHECK(examples.size() == count);
    for (const SpanExample& example : examples) {
      for (const GoldAnswer& answer : example.answers.value()) {
        const TextRange range = locate_answer({example.id, "", example.context, std::vector{answer}});
        REQUIRE(example.context.substr(range.begin, range.size()) == answer.text);
      }
    }
  }
}

TEST_CASE("ReCAM and its example submission are read", "[data]") {
  if (test::public_data().empty()) SKIP("LEGERE_DATA is not set");
  const std::vector<std::pair<std::string, std::size_t>> sets{
      {"1_dev", 837}, {"2_dev", 851}, {"1_trial", 1000}, {"2_trial", 1000}};
  for (const auto& [name, count] : sets) {
    const auto examples = read_cloze(published("recam/Task_" + name + ".jsonl.gz"));
    CHECK(examples.size() == count);
    CHECK(std::ranges::all_of(examples, [](const ClozeExample& example) {
      return example.options.size() == 5 && example.label && example.question.contains(placeholder);
    }));
  }
  const auto scored = score_file(read_cloze(published("recam/Task_1_dev.jsonl.gz")),
                                 published("recam/submission_example_subtask1.csv"));
  CHECK(scored.metrics.count == 837);
  CHECK_THAT(scored.metrics.accuracy, WithinAbs(100.0 * 484 / 837, 1e-9));
}
