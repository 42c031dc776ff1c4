#include "shell.hpp"

namespace legere::test {

TEST_CASE("help names every command, and each command has its own") {
  const Shell legere;
  for (const std::string command : {"ask", "choose", "predict", "eval", "ensemble", "check", "train",
                                    "ablate", "augment", "tokenize", "info"}) {
    CHECK_THAT(legere("--help").out, ContainsSubstring(command));
    CHECK(legere(command + " --help").code == 0);
  }
  CHECK(legere("").code == 2);
  CHECK_THAT(legere("info --device cpu --precision fp32 --threads 3").out,
             ContainsSubstring("threads      3\nprecision    fp32\nproducts     "));
}

TEST_CASE("auto uses the CPU for a model that no GPU here can run, and asking for the GPU says why not") {
  const Shell legere;
  const std::string predict = "predict --model models/bert --data models/span.jsonl";  // Its head size is 12.
  CHECK(legere(predict).out == legere(predict + " --device cpu").out);
  const bool none = legere("info --device cuda").code != 0;
  check_refusal(legere(predict + " --device cuda"), 1, none ? "--device cuda: no usable GPU: " : "not 12");
  check_refusal(legere(predict + " --precision fp8"), 1, "--precision fp8: ");
  check_refusal(legere(predict + " --precision fp8 --device cpu"), 2, "needs a GPU");
  CHECK_THAT(legere("info").out, ContainsSubstring("\ngpu          "));
}

TEST_CASE("predict writes a line for each example, and eval scores it as it scores the model") {
  const Shell legere;
  for (const std::string task : {"cloze", "span"}) {
    const std::string data = " --data models/" + task + ".jsonl";
    REQUIRE(legere("predict --model models/electra --out p.jsonl" + data).code == 0);
    const Outcome printed = legere("predict --model models/electra" + data);
    CHECK(printed.out == read_file(legere / "p.jsonl"));
    CHECK(legere("predict --model models/electra --out /dev/stdout" + data).out == printed.out);
    CHECK(printed.lines().at(1)["id"] == "1");
    const auto keys = task == "span" ? std::vector{"answer", "start", "end", "score", "confidence"}
                                     : std::vector{"choice", "option", "logits", "probabilities"};
    for (const char* key : keys) CHECK(printed.lines().at(0).contains(key));
    CHECK(printed.lines().at(0).size() == keys.size() + 1);

    const Outcome scored = legere("eval --json --predictions p.jsonl" + data);
    CHECK(scored.lines().at(0)["count"] == printed.lines().size());
    CHECK(scored.out == legere("eval --json --model models/electra" + data).out);
  }
}

TEST_CASE("train learns its data, and the saved model brings its head and settings, which flags outrank") {
  const Shell legere;
  const std::string hard = " --epochs 80 --learning-rate 5e-3 --dropout 0 --model models/roberta";
  const Outcome cloze =
      legere("train --head masked-lm --data models/cloze.jsonl --dev models/cloze.jsonl --out c" + hard);
  CHECK(cloze.out == "saved c after 80 steps on 2 samples; dev accuracy 100.00\n");
  CHECK_THAT(cloze.error, ContainsSubstring("unused tensors: discriminator_predictions.dense.bias, "));
  CHECK(legere("eval --json --model c --data models/cloze.jsonl").lines().at(0)["accuracy"] == 100);

  REQUIRE(legere("train --data models/span.jsonl --max-length 60 --out s" + hard).code == 0);
  CHECK(read_json(legere / "s/legere.json")["max_length"] == 60);
  CHECK(legere("eval --json --model s --data models/span.jsonl").lines().at(0)["exact"] == 100);
  const Outcome forced = legere("eval --model s --data models/span.jsonl --no-answer off");
  CHECK_THAT(forced.out, ContainsSubstring("exact     66.67"));
  CHECK_THAT(forced.error,
             ContainsSubstring("1 of 3 questions have no answer, but the model may not abstain"));

  write_file(legere / "garden.txt", "Bees visit the garden in May. The keeper takes the honey in August.");
  CHECK_THAT(legere("ask --model s --context garden.txt 'Who visits?'").out,
             ContainsSubstring("Bees\n\n  [Bees] visit the garden"));
  CHECK_THAT(legere("ask --model s --context - 'Who sings?' < garden.txt").out,
             ContainsSubstring("No answer"));
  CHECK_THAT(legere("choose --model c --context garden.txt '@placeholder is taken late.' Water Honey").out,
             ContainsSubstring("Honey\n0.0"));

  check_refusal(legere("predict --model s --data models/cloze.jsonl"), 1,
                "s has no trained discriminator head");
  CHECK_THAT(legere("train --model s --data models/cloze.jsonl --out new --max-steps 1").error,
             ContainsSubstring("new tensors: discriminator_predictions.dense.weight, "));
}

TEST_CASE("a passage cannot steer the terminal") {
  const Shell legere;
  write_file(legere / "p.txt", "Bees \x1B[2J visit \xC2\x9B the garden.");
  const Outcome outcome = legere("ask --model models/bert --context p.txt Who");
  CHECK_THAT(outcome.out,
             ContainsSubstring("garden") && !ContainsSubstring("\x1B") && !ContainsSubstring("\xC2\x9B"));
}

TEST_CASE("tokenize gives ids and code point offsets, and names a bad line") {
  const Shell legere;
  write_file(legere / "in", "{\"text\": \"é a\"}\r\n\n{\"text\": \"\"}");
  const std::vector<Json> lines = legere("tokenize --model models/bert < in").lines();
  REQUIRE(lines.size() == 2);
  CHECK(lines[0]["offsets"] == Json::parse("[[0, 1], [2, 3]]"));
  CHECK(lines[1]["ids"].empty());
  write_file(legere / "in", "\n{\"txt\": 1}");
  check_refusal(legere("tokenize --model models/bert < in"), 1,
                "standard input, line 2: key 'text' not found");
}

TEST_CASE("wrong usage exits with 2 and a failure with 1, each with one line that names the cause") {
  const Shell legere;
  const std::string span = " --model models/bert --data models/span.jsonl";
  check_refusal(legere("frobnicate"), 2, "frobnicate");
  check_refusal(legere("predict --data models/span.jsonl"), 2, "--model");
  check_refusal(legere("eval --data models/span.jsonl"), 2, "--model or --predictions");
  check_refusal(legere("predict --precision fp7" + span), 2, "fp7");
  check_refusal(legere("predict --head discriminator" + span), 2, "does not suit the span task");
  check_refusal(legere("predict --long-input window-min" + span), 2, "does not suit the span task");
  check_refusal(legere("train --out o --loss bce" + span), 2, "the loss bce does not suit the head span");
  check_refusal(legere("train --out o --epochs 0" + span), 2, "epochs must be at least 1");

  check_refusal(legere("predict --model models/bert --data absent.json"), 1, "absent.json");
  check_refusal(legere("predict --model ./absent --data models/span.jsonl"), 1, "./absent");
  check_refusal(legere("predict --out absent/p.jsonl" + span), 1, "absent/p.jsonl: cannot write");
  check_refusal(legere("train --out o --dev models/cloze.jsonl" + span), 1, "is not of the same task");
  write_file(legere / "bad.jsonl",
             R"({"id": "x", "article": "a", "question": "no blank", "options": ["a", "b"]})");
  check_refusal(legere("predict --model models/bert --data bad.jsonl --out p"), 1,
                "bad.jsonl: example \"x\": the question has no @placeholder");
  CHECK_FALSE(std::filesystem::exists(legere / "p"));
  CHECK_FALSE(std::filesystem::exists(legere / "o"));
}

TEST_CASE("nothing of the user's is overwritten unasked") {
  const Shell legere;
  std::filesystem::copy(fixture("models/span.jsonl"), legere / "data.jsonl");
  check_refusal(legere("predict --model models/bert --data data.jsonl --out ./data.jsonl"), 2,
                "would overwrite the input");
  CHECK(read_file(legere / "data.jsonl") == read_file(fixture("models/span.jsonl")));

  const std::string train = "train --model models/bert --data data.jsonl --max-steps 1 --out o";
  REQUIRE(legere(train).code == 0);
  check_refusal(legere(train), 1, "o: is not empty");
  check_refusal(legere(train + "/config.json/x"), 1, "config.json: is not a folder");
  CHECK(legere(train + " --overwrite").code == 0);
}

}  // namespace legere::test
