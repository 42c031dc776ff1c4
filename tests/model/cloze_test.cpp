#include "tiny_models.hpp"

namespace legere::test {

TEMPLATE_TEST_CASE("options are scored on all their pieces, whatever their order", "", Discriminator,
                   MaskedLm) {
  const auto model = load_tiny<TestType>(tiny("roberta"));
  ClozeExample example = tiny_cloze().back();
  example.options = {"zqa", "zqb", "the", "zqa"};
  const Choice choice = model.predict(example);
  CHECK(std::abs(choice.logits[0] - choice.logits[1]) > 1e-3);
  CHECK(choice.logits[0] == choice.logits[3]);
  CHECK(choice.option == example.options[choice.index]);
  const double sign = TestType::higher_is_better ? 1 : -1;
  for (std::size_t i = 0; i < 4; ++i) {
    CHECK(sign * choice.logits[i] <= sign * choice.logits[choice.index]);
    CHECK_THAT(std::log(choice.probabilities[i] / choice.probabilities[0]),
               WithinAbs(sign * (choice.logits[i] - choice.logits[0]), 1e-9));
  }

  std::ranges::reverse(example.options);
  std::vector<double> reversed = model.predict(example).logits;
  std::ranges::reverse(reversed);
  CHECK(largest_difference(reversed, choice.logits) < 1e-5);
}

TEST_CASE("a long question is cut around its blank") {
  const Tokenizer tokenizer = Tokenizer::load(tiny("bert"));
  const TokenIds pieces = tokenizer.encode("zq").ids;
  for (const auto& [before, after] : {std::pair{100, 0}, {0, 100}, {100, 100}, {3, 100}}) {
    const FilledQuestion filled =
        fill_blank(tokenizer, std::string(before, '.') + "@placeholder" + std::string(after, ','), "zq", 20);
    CHECK(filled.cut);
    CHECK(filled.ids.size() == 20);
    CHECK(std::ranges::equal(slice(filled.ids, filled.blank), pieces));
    CHECK(filled.blank.begin == (after == 0 ? 18U : std::min(before, 9) + 0U));
  }
}

TEST_CASE("a malformed cloze question is refused by its id, before any work") {
  const auto model = load_tiny<Discriminator>(tiny("electra"));
  const auto predict = [&](const std::string& question, const std::vector<std::string>& options) {
    const std::vector<ClozeExample> examples{tiny_cloze().front(),
                                             {.id = "q", .question = question, .options = options}};
    model.predict(examples, {.on_progress = [](const Progress&) { fail("work began"); }});
  };
  CHECK_THROWS_WITH(predict("no blank", {"a"}), "example \"q\": the question has no @placeholder");
  CHECK_THROWS_WITH(predict("@placeholder @placeholder", {"a"}),
                    ContainsSubstring("more than one @placeholder"));
  CHECK_THROWS_WITH(predict("@placeholder", {}), ContainsSubstring("has no options"));
  CHECK_THROWS_WITH(predict("un@placeholder", {"a", " "}), ContainsSubstring("an option is blank"));
  CHECK_THROWS_WITH(predict("@placeholder", {std::string(99, '!')}),
                    ContainsSubstring("an option has 99 tokens"));
  CHECK_THROWS_WITH(predict("@placeholder", {"a"}), "work began");
}

}  // namespace legere::test
