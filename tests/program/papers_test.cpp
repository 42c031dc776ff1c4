// Recipes, folds, ensembles, submissions and ablations, through the program.
#include "shell.hpp"

namespace legere::test {
namespace {

const std::string cloze_data = " --data models/cloze.jsonl";

Json identity_of(const std::filesystem::path& run) {
  return read_json(run / "legere-run/run.json")["identity"];
}

}  // namespace

TEST_CASE(
    "every recipe trains, with its paper's settings, which outrank a saved model's and yield to flags") {
  const Shell legere;
  for (const std::string recipe :
       {"pet", "rank", "disc", "disc-recadam", "disc-upper", "disc-upper-recadam", "disc-denoise-recadam"}) {
    CAPTURE(recipe);
    REQUIRE(
        legere("train --model models/electra --recipe " + recipe + " --out " + recipe + cloze_data).code ==
        0);
    const Json run = identity_of(legere / recipe);
    CHECK(run["learning_rate"] == 1e-5);
    CHECK((run["optimizer"] == "recadam") == recipe.ends_with("recadam"));
    CHECK((run["long_input"] == "upper-attention") == recipe.starts_with("disc-upper"));
    CHECK((run["loss"] == "bi-tempered") ==
          std::filesystem::exists(legere / recipe / "legere-run/suspects.jsonl"));
    CHECK(legere("predict --model " + recipe + cloze_data).lines().size() == 2);
  }

  const std::string span = " --data models/span.jsonl --dev models/span.jsonl";
  REQUIRE(legere("train --model models/bert --max-length 40 --max-steps 1 --out short" + span).code == 0);
  const Outcome outcome = legere("train --model short --recipe dialdoc --epochs 2 --out long" + span);
  CHECK_THAT(outcome.error, ContainsSubstring(", loss ") && !ContainsSubstring("new tensors"));
  const Json run = identity_of(legere / "long");
  CHECK(run["epochs"] == 2);
  CHECK(run["max_answer_length"] == 50);
  CHECK(run["max_length"] > 40);
  check_refusal(legere("train --model models/bert --recipe dialdoc --out o" + cloze_data), 2,
                "does not suit the cloze task");
}

TEST_CASE("an ensemble is the same live and from saved predictions, and can keep its best members") {
  const Shell legere;
  for (const std::string task : {"cloze", "span"}) {
    const std::string data = " --data models/" + task + ".jsonl";
    REQUIRE(legere("train --model models/albert --epochs 60 --learning-rate 5e-3 --dropout 0 --out " + task +
                   data)
                .code == 0);
    REQUIRE(legere("predict --model models/roberta --out a" + data).code == 0);
    REQUIRE(legere("predict --out b --model " + task + data).code == 0);
    const std::string both = "predict --model models/roberta --model " + task + data;
    CHECK(legere(both).out == legere("ensemble a b" + data).out);
    CHECK(legere(both).out != read_file(legere / "a"));
    const std::string best = " --best 1 --dev models/" + task + ".jsonl";
    CHECK(legere(both + best).out == read_file(legere / "b"));
    CHECK(legere("ensemble a b" + data + best).out == read_file(legere / "b"));
    check_refusal(legere("ensemble a b --out b" + data), 2, "would overwrite the input");
  }
}

TEST_CASE("saved predictions of different heads are combined as those heads are live") {
  const Shell legere;
  REQUIRE(legere("train --model models/bert --head ranker --out r" + cloze_data).code == 0);
  REQUIRE(legere("train --model models/bert --head masked-lm --out m" + cloze_data).code == 0);
  REQUIRE(legere("train --model models/bert --head discriminator --out d" + cloze_data).code == 0);
  for (const std::string model : {"r", "m", "d"})
    REQUIRE(legere("predict --model " + model + " --out " + model + ".jsonl" + cloze_data).code == 0);
  CHECK(legere("ensemble r.jsonl m.jsonl" + cloze_data).out ==
        legere("predict --model r --model m" + cloze_data).out);
  CHECK(legere("ensemble m.jsonl d.jsonl" + cloze_data).out ==
        legere("predict --model m --model d" + cloze_data).out);
}

TEST_CASE("each submission scores as the lines do, and eval tells how far two sets of predictions differ") {
  const Shell legere;
  for (const auto& [task, format] : {std::pair{"cloze", "recam"}, {"span", "squad"}, {"span", "dialdoc"}}) {
    const std::string data = concat(" --data models/", task, ".jsonl");
    REQUIRE(legere(concat("predict --model models/bert --out p --format ", format, data)).code == 0);
    Json live = legere("eval --json --model models/bert" + data).lines().at(0);
    live.erase("calibration_error");  // A submission has no confidences.
    CHECK(legere("eval --json --predictions p" + data).lines().at(0) == live);
    CHECK(legere("eval --json --model models/bert --baseline p" + data).lines().at(0)["differing"] == 0);
  }
  const std::string span = " --data models/span.jsonl";
  REQUIRE(
      legere("train --model models/bert --epochs 80 --learning-rate 5e-3 --dropout 0 --out m" + span).code ==
      0);
  const Json change = legere("eval --json --model m --baseline p" + span).lines().at(0);
  CHECK(change["differing"] == 100);
  CHECK(change["f1_change"] ==
        change["f1"].get<double>() -
            legere("eval --json --predictions p" + span).lines().at(0)["f1"].get<double>());
  check_refusal(legere("predict --model models/bert --format recam" + span), 2, "squad, dialdoc");
  check_refusal(legere("ensemble p p" + span), 1, "a submission lacks the scores");
}

TEST_CASE("folds leave out-of-fold predictions, and a folder that predicts as their ensemble") {
  const Shell legere;
  const std::string train = "train --model models/bert --learning-rate 1e-3 --out f" + cloze_data;
  CHECK_THAT(legere(train + " --folds 2").out, ContainsSubstring("saved f as 2 folds; out-of-fold accuracy"));
  CHECK(legere("predict --model f" + cloze_data).out ==
        legere("predict --model f/fold-0 --model f/fold-1" + cloze_data).out);
  CHECK(legere("eval --json --predictions f/out-of-fold.jsonl" + cloze_data).lines().at(0)["count"] == 2);
  check_refusal(legere(train + " --folds 2"), 1, "is not empty");
  CHECK_THAT(legere(train + " --overwrite").error, ContainsSubstring("holds folds"));
  check_refusal(legere("train --model models/bert --out g --folds 3" + cloze_data), 1,
                "the 2 different passages");
}

TEST_CASE("questions made from news warm a model up, as training on them first would") {
  const Shell legere;
  std::string news;
  for (const char* word : {"garden", "honey", "keeper", "harbour", "winter", "bridge"})
    news += concat(R"({"title": "The )", word, R"( is in the news", "text": "The )", word, " is here. The ",
                   word, R"( is old."})", "\n");
  write_file(legere / "news.jsonl", news);
  check_refusal(legere("augment --data news.jsonl --out news.jsonl"), 2, "would overwrite the input");
  REQUIRE(legere("augment --data news.jsonl --out made.jsonl").code == 0);
  const std::string train = "train --learning-rate 1e-3";
  REQUIRE(legere(train + " --model models/bert --warm-up-data made.jsonl --out both" + cloze_data).code == 0);
  REQUIRE(legere(train + " --model models/bert --data made.jsonl --epochs 1 --out first").code == 0);
  REQUIRE(legere(train + " --model first --out second" + cloze_data).code == 0);
  CHECK((read_file(legere / "both/model.safetensors") == read_file(legere / "second/model.safetensors")));
}

TEST_CASE("a dialogue may be given as turns") {
  const Shell legere;
  write_file(
      legere / "d.jsonl",
      R"({"context": "Bees visit.", "dialogue": [{"role": "agent", "utterance": "Hi"}, {"role": "user", "utterance": "Who?"}]})"
      R"({"context": "Bees visit.", "question": "user: Who? agent: Hi", "dialogue": 7})");
  const std::vector<Json> lines = legere("predict --model models/bert --data d.jsonl").lines();
  CHECK_THAT(lines.at(0)["score"].get<double>(), WithinAbs(lines.at(1)["score"].get<double>(), 1e-5));
}

TEST_CASE("ablate tabulates its rows, and does only what is left when it is run again") {
  const Shell legere;
  const std::string ablate =
      "ablate --model models/bert --dev models/cloze.jsonl --out t --dropout 0 --epochs 60" + cloze_data;
  const std::string rows = " 'disc --learning-rate 0' --row '--head ranker --learning-rate 5e-3'";
  const Outcome first = legere(ablate + rows + " --seeds 1");
  CHECK_THAT(first.out, ContainsSubstring("| --head ranker --learning-rate 5e-3 | accuracy | 100.00 |") &&
                            ContainsSubstring(", noise |"));
  CHECK(first.out == read_file(legere / "t/table.md"));
  CHECK_THAT(read_file(legere / "t/table.csv"),
             ContainsSubstring(",\"'--head ranker --learning-rate 5e-3\",accuracy,2,1,100.0000,"));

  const Outcome again = legere(ablate + rows + " --seeds 1");
  CHECK(again.out == first.out);
  CHECK_THAT(again.error, !ContainsSubstring("steps: about"));
  const Outcome more = legere(ablate + rows + " --seeds 2 --ensemble 1");
  CHECK_THAT(more.out, ContainsSubstring("| ensemble of the best 1 | accuracy | 100.00 |"));
  CHECK_THAT(more.error, ContainsSubstring("steps: about"));

  CHECK_THAT(legere(ablate + rows + " --clip-norm 2").error,
             ContainsSubstring("clip_norm was 1.0 and is now 2.0"));
  check_refusal(legere(ablate + " disc dsic"), 2, "dsic");
  check_refusal(legere(ablate + " disc 'rank --loss bce'"), 2, "does not suit the head ranker");
}

}  // namespace legere::test
