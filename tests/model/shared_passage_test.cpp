// SharedPassage. tests/oracles/compare_models.py also compares it with transformers under an attention mask.
#include "tiny_models.hpp"

namespace legere::test {
namespace {

template <class H, class B = Cpu<Fp64>>
using Sharing = Pipeline<AutoEncoder, H, SharedPassage, B>;

constexpr SharedPassage short_windows{.max_length = 56};

}  // namespace

TEMPLATE_TEST_CASE(
    "under a shared passage, a score depends neither on the order nor on the number of options", "",
    Discriminator, MaskedLm) {
  const auto model = Sharing<TestType>::load(tiny(GENERATE("bert", "roberta", "albert")), short_windows);
  ClozeExample example = tiny_cloze().front();
  REQUIRE(model.survey(std::vector{example}).front().windows > 1);
  // More than share one pass, of one to many pieces.
  example.options = {"the", "zqxjk", "a", "ferry", "ice", "zq", "winter", "seven", "red café", "two", "in"};
  const std::vector<double> together = model.predict(example).logits;
  CHECK(std::abs(together[0] - together[1]) > 1e-3);

  ClozeExample changed = example;
  std::ranges::reverse(changed.options);
  const std::vector<double> reversed = model.predict(changed).logits;
  for (std::size_t i = 0; i < together.size(); ++i) {
    changed.options = {example.options[i]};
    CHECK_THAT(model.predict(changed).logits[0], WithinAbs(together[i], 1e-12));
    CHECK_THAT(reversed.rbegin()[i], WithinAbs(together[i], 1e-12));
  }
}

TEST_CASE(
    "with one layer and options of one piece, sharing the passage changes neither scores nor gradients") {
  // The only layer's keys come straight from the embeddings, so it cannot matter what the passage attends to.
  const TemporaryFolder folder;
  std::filesystem::copy(tiny("electra"), folder / "model");
  change_config(folder / "model/config.json", {{"num_hidden_layers", 1}});
  std::vector examples{tiny_cloze().front()};
  examples[0].options = {"the", "a", "b"};
  examples[0].label = 1;
  const auto shared = Sharing<Discriminator>::load(folder / "model", short_windows);
  const auto plain =
      Sharing<Discriminator>::with<WindowMin>::load(folder / "model", WindowMin{.max_length = 56});
  CHECK(largest_difference(outputs_of(shared.predict(examples)), outputs_of(plain.predict(examples))) <
        1e-12);
  const Gradients expected = plain.gradients(examples);
  for (const auto& [name, gradient] : shared.gradients(examples).by_name)
    CHECK(largest_difference(gradient, expected.by_name.at(name)) < 1e-12);
}

TEMPLATE_TEST_CASE("gradients through a shared passage match finite differences", "", Discriminator, Ranker,
                   MaskedLm) {
  const auto [error, tensor] =
      Sharing<TestType>::load(tiny("bert"), short_windows).check_gradients(tiny_cloze());
  CAPTURE(tensor);
  CHECK(error < 1e-5);
}

TEST_CASE("a model learns with a shared passage, in as many steps, and is not read another way by accident") {
  using Model = Sharing<Discriminator, Cpu<Fp32>>;
  const FitOptions options{.epochs = 40, .learning_rate = 5e-3, .batch_size = 3, .dropout = 0};
  auto model = Model::load(tiny("electra"));
  CHECK(model.fit(tiny_cloze(), options).losses.size() == 40 * 2);  // Two questions of three options.
  const TemporaryFolder folder;
  model.save(folder.path());
  CHECK(Model::load(folder.path()).evaluate(tiny_cloze()).accuracy == 100);
  CHECK_THROWS_WITH(Model::with<WindowMin>::load(folder.path()),
                    ContainsSubstring("trained with SharedPassage"));
  CHECK_NOTHROW(Model::with<WindowMin>::load(folder.path(), WindowMin{}));
}

TEST_CASE("an option's score is the best of its windows' scores, which cover the passage") {
  const ClozeExample example = tiny_cloze().front();
  const Choice choice =
      Sharing<Discriminator>::load(tiny("bert"), short_windows).predict(example, {.window_scores = true});
  REQUIRE(choice.windows.size() > 1);
  CHECK(choice.windows.front().bytes.begin == 0);
  CHECK(choice.windows.back().bytes.end == example.context.size());
  for (std::size_t option = 0; option < example.options.size(); ++option) {
    const auto own = [&](const WindowScores& window) { return window.scores[option]; };
    CHECK(own(std::ranges::max(choice.windows, {}, own)) == choice.scores[option]);
  }
}

}  // namespace legere::test
