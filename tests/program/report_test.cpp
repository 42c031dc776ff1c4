// report, calibrate, and questions over several documents, through the program.
#include <ranges>

#include "legere/core/utf8.hpp"
#include "shell.hpp"

namespace legere::test {

TEST_CASE("a report names each miss's cause, marks both texts, and leaves users' text as text") {
  const Shell legere;
  const std::string passage = "Ann <b>paid</b> Bo & Cy.";
  std::string data;
  std::string lines;
  const auto add = [&](const std::string& id, const Json& gold, std::size_t start, std::size_t end) {
    data += Json{{"id", id},
                 {"question", "=1+1 <script>"},
                 {"context", passage},
                 {"answers", gold},
                 {"domain", "<i>"}}
                .dump() +
            "\n";
    lines += Json{{"id", id},       {"answer", passage.substr(start, end - start)},
                  {"start", start}, {"end", end},
                  {"score", 0},     {"confidence", 0.5}}
                 .dump() +
             "\n";
  };
  add("right", {"Ann"}, 0, 3);
  add("\"><img>", {"Bo & Cy"}, 4, 18);
  add("@place", {"Ann"}, 21, 23);
  add("silent", {"Ann"}, 0, 0);
  add("absent", {"Dee"}, 0, 3);
  add("eager", Json::array(), 0, 3);
  write_file(legere / "data", data);
  write_file(legere / "lines", lines);
  const Outcome outcome = legere("report --data data --predictions lines --csv misses.csv");
  REQUIRE(outcome.code == 0);
  for (const char* part :
       {"all (5)", "out of reach (1)", "wrong boundary (1)", "wrong place (1)", "abstained (1)",
        "should abstain (1)", "<td>&#60;i&#62;</td><td>6</td>", "<td>unanswerable</td><td>1</td>",
        R"(<mark class="gold predicted">Bo</mark><mark class="gold "> &#38; Cy</mark>)"})
    CHECK_THAT(outcome.out, ContainsSubstring(part));
  for (const char* markup : {"<script", "<img", "<b>paid", "<i>", "src=", "href="})
    CHECK_THAT(outcome.out, !ContainsSubstring(markup));
  CHECK_THAT(read_file(legere / "misses.csv"),
             ContainsSubstring(R"("'@place",wrong place,0.5000,"'=1+1 <script>","Ann","Cy")") &&
                 ContainsSubstring(R"("""><img>")"));

  CHECK_THAT(legere("report --data data --predictions lines --model models/bert --max-answer-length 1").out,
             !ContainsSubstring("wrong boundary (1)"));
  CHECK(legere("eval --json --data data --predictions lines").lines()[0]["calibration_error"] == 2.0 / 6);
  CHECK(legere("eval --json --data data --predictions lines --baseline lines")
            .lines()[0]["calibration_error"] == 2.0 / 6);
  std::string as_text;
  for (const auto line : std::views::split(trim(lines), '\n')) {
    Json record = Json::parse(line);
    record["confidence"] = record["confidence"].dump();
    as_text += record.dump() + "\n";
  }
  write_file(legere / "as_text", as_text);
  CHECK(legere("eval --json --data data --predictions as_text").lines()[0]["calibration_error"] == 2.0 / 6);
  check_refusal(legere("report --data data --predictions lines --out lines"), 2, "would overwrite the input");
  check_refusal(legere("report --data data --predictions lines --out x --csv ./x"), 2, "the same file");
  check_refusal(legere("report models/bert"), 1, "holds no run");
}

TEST_CASE("a run's report has its curves, and each option's score in each window") {
  const Shell legere;
  REQUIRE(legere("train --model models/electra --long-input shared-passage --max-length 50 --data "
                 "models/cloze.jsonl "
                 "--dev models/cloze.jsonl --out run")
              .code == 0);
  CHECK_THAT(legere("report run").out,
             ContainsSubstring("<title>Loss") && ContainsSubstring("<title>Dev score"));
  Json example = Json::parse(read_file(legere / "models/cloze.jsonl")
                                 .substr(0, read_file(legere / "models/cloze.jsonl").find('\n')));
  example["label"] =
      legere("predict --model run --data models/cloze.jsonl").lines()[0]["choice"] == 0 ? 1 : 0;
  write_json(legere / "missed", example);
  const std::string page = legere("report run --data missed").out;
  const std::string miss = page.substr(page.find("<article"));
  CHECK(miss.find("<tr><td>") != miss.rfind("<tr><td>"));
  REQUIRE(legere("predict --model run --data missed --out lines").code == 0);
  CHECK(legere("report --predictions lines --model run --data missed").out.ends_with(miss));
}

TEST_CASE("calibrate saves a model that answers alike with other confidences") {
  const Shell legere;
  REQUIRE(legere("calibrate --model models/bert --data models/span.jsonl --out calibrated").code == 0);
  const Json before = legere("predict --model models/bert --data models/span.jsonl").lines()[0];
  const Json after = legere("predict --model calibrated --data models/span.jsonl").lines()[0];
  CHECK(after["score"] == before["score"]);
  CHECK(after["confidence"] != before["confidence"]);
  check_refusal(legere("calibrate --model models/bert --data models/span.jsonl --out calibrated"), 1,
                "is not empty");
}

TEST_CASE("a line may bring several documents with boundaries, and ask may have several files") {
  const Shell legere;
  write_file(legere / "data",
             R"({"question": "Who?", "contexts": ["", {"context": "é Bees fly", "boundaries": [[2, 6]]}]})");
  const std::string predict = "predict --model models/bert --data data --top-k 20";
  const Outcome outcome = legere(predict);
  CHECK(outcome.lines()[0]["answer"] == "Bees");
  CHECK(outcome.lines()[0]["document"] == 1);
  write_file(legere / "lines", outcome.out);
  for (const std::string rule : {"probabilities", "votes", "most-confident"}) {
    CHECK(legere("ensemble lines lines --data data --top-k 20 --average " + rule).out == outcome.out);
    CHECK(legere(predict + " --model models/bert --average " + rule).out == outcome.out);
  }
  write_file(legere / "bad",
             R"({"question": "Who?", "contexts": ["a", {"context": "b", "boundaries": [[0, 6]]}]})");
  CHECK_THAT(legere("check --data bad").out, ContainsSubstring("the boundaries [0, 6"));
  write_file(legere / "empty.txt", " ");
  write_file(legere / "bees.txt", "Bees");
  CHECK_THAT(legere("ask --model models/bert --context empty.txt --context bees.txt Who").out,
             ContainsSubstring("bees.txt, characters 0 to 4"));
}

}  // namespace legere::test
