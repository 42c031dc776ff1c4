#include <type_traits>

#include "tiny_models.hpp"

namespace legere::test {
namespace {

using Baseline = Pipeline<Electra<Large>, Discriminator, Adam, Truncate>;
static_assert(std::is_same_v<Baseline, Pipeline<Truncate, Cpu<>, Bce, Discriminator, Electra<Large>>>);
static_assert(
    std::is_same_v<Baseline::with<MaskedLm>, Pipeline<Electra<Large>, MaskedLm, CrossEntropy, Truncate>>);
static_assert(
    std::is_same_v<Baseline::with<WindowMin>::with<Span, Bert<>>, Pipeline<Bert<>, Span, SlidingWindow>>);
static_assert(std::is_same_v<Baseline::with<>, Baseline>);
static_assert(
    std::is_same_v<Baseline::with<Ranker>, Pipeline<Electra<Large>, Ranker, CrossEntropy, Truncate>>);

// As transformers counts them, without pooler or head.
static_assert(Electra<Small>::parameter_count == 13'483'008);
static_assert(Electra<Large>::parameter_count == 334'092'288);
static_assert(Bert<Base>::parameter_count == 108'891'648);
static_assert(Roberta<Base>::parameter_count == 124'055'040);
static_assert(Albert<Base>::parameter_count == 11'092'992);
static_assert(DistilBert<Distilled>::parameter_count == 66'362'880);
static_assert(Albert<Base>::weight_bytes(DType::bf16) == 2 * 11'092'992);

/// Policies as a user would write them, outside the library.
struct LastWindow {
  static constexpr std::string_view name = "last-window";
  static std::vector<TokenRange> windows(const Passage& passage) {
    return {{passage.length - std::min(passage.length, passage.room), passage.length}};
  }
};

struct Frozen {
  static constexpr std::string_view name = "frozen";
  static AdamCoefficients coefficients(const Update& /*unused*/) { return {}; }
};

/// A ranker that reads the option's own tokens.
struct OptionRanker : Ranker {
  static constexpr std::string_view name = "option-ranker";

  static nn::Chain network(nn::ParameterTable& table, const nn::Architecture& a) {
    return nn::Chain().add(nn::MeanRows{}).add(nn::Linear(table, {"judge"}, a.shape.hidden, 1).as_logits());
  }
  static Probe probe(const FilledQuestion& question, const Tokenizer& /*unused*/) {
    return {question.ids, question.blank};
  }
};

}  // namespace

TEST_CASE("a fixed shape loads the checkpoint that has it, and refuses another by name") {
  static constexpr Shape shape{.layers = 3,
                               .hidden = 24,
                               .heads = 2,
                               .feed_forward = 40,
                               .embedding = 16,
                               .vocabulary = 232,
                               .positions = 80};
  const auto fixed = Pipeline<Albert<shape>, Span>::load(tiny("albert"));
  CHECK(outputs_of(fixed.predict(tiny_span())) ==
        outputs_of(Pipeline<Albert<>, Span>::load(tiny("albert")).predict(tiny_span())));

  const Weights weights = Weights::open(tiny("albert"));
  Index stored = 0;
  for (const std::string& name : weights.names())
    stored += name.starts_with("albert.") ? weights.find(name)->size() : 0;
  CHECK(Albert<shape>::parameter_count == stored);

  CHECK_THROWS_WITH(
      (Pipeline<Albert<Base>, Span>::load(tiny("albert"))),
      ContainsSubstring(
          "config.json: the checkpoint has layers = 3, but the pipeline's type fixes it at 12"));
  CHECK_THROWS_WITH((Pipeline<Roberta<>, Span>::load(tiny("albert"))),
                    ContainsSubstring("model_type is \"albert\""));
}

TEST_CASE("erased policies that do not go together are refused") {
  const auto load = [](const char* loss, const char* long_input) {
    return AnySpanPipeline::load(tiny("bert"), AnySpanHead::of(Span{}), *Losses::find(loss),
                                 AnyOptimizer::of(Adam{}), *LongInputs::find(long_input),
                                 AnyBackend::of(Cpu<>{}));
  };
  CHECK_THROWS_WITH(load("bce", "truncate"), "the loss bce does not suit the head span");
  CHECK_THROWS_WITH(load("cross-entropy", "window-min"),
                    "the long-input policy window-min does not suit the span task");
}

TEST_CASE("a user's long-input policy and optimizer plug in") {
  auto model = Pipeline<Bert<>, Span, LastWindow, Frozen>::load(
      tiny("bert"), Span{.max_answer_length = 9, .no_answer = false});
  SpanExample example = tiny_span().front();
  example.context = std::string(3000, '-') + " " + example.context.str();
  const Answer before = model.predict(example);
  CHECK(before.start > 2900);
  model.fit(tiny_span(), {.learning_rate = 1});
  CHECK(model.predict(example).score == before.score);
}

TEST_CASE("a user's head plugs in, has the right gradient, learns and is saved") {
  using Model = Pipeline<Roberta<>, OptionRanker>;
  CHECK(Model::with<Cpu<Fp64>>::load(tiny("roberta")).check_gradients(tiny_cloze()).error < 1e-5);
  auto model = Model::load(tiny("roberta"));
  model.fit(tiny_cloze(), {.epochs = 60, .learning_rate = 5e-3, .dropout = 0});
  const TemporaryFolder folder;
  model.save(folder.path());
  CHECK(Model::load(folder.path()).evaluate(tiny_cloze()).accuracy == 100);
}

}  // namespace legere::test
