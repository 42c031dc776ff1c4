// The cloze paper's heads and long-input policies, and the span paper's dialogues.
#include "tiny_models.hpp"

namespace legere::test {
namespace {

/// From the gradient in one pass, relative to its size.
double gradient_gap(const Network& network, const TrainingSet& set, MicroBatching batching) {
  const auto gradient = [&](std::optional<MicroBatching> chosen) {
    Learner learner = network.learner({}, chosen);
    learner.accumulate(set, set.all_numbers(), 1, nn::Noise{RandomKey{1}});
    return network.device().downloaded(learner.parameters().gradients());
  };
  const std::vector<double> whole = gradient({});
  return largest_difference(gradient(batching), whole) / distance(whole);
}

/// The two passages differ only in their last words, which name the answer.
std::vector<ClozeExample> evidence_at_the_end() {
  std::vector<ClozeExample> examples;
  const std::vector<std::string> options{"a", "i"};
  for (const std::size_t label : {0, 1}) {
    examples.push_back({.question = "@placeholder .",
                        .context = std::string(40, '.') + " " + options[label] + " " + options[label],
                        .options = options,
                        .label = label});
  }
  return examples;
}

}  // namespace

TEST_CASE("every cloze head, loss and long-input policy has the gradient of finite differences") {
  const std::string family = GENERATE("electra", "albert");
  const auto error = [&]<class H, class L, class I>(const H& head, const L& loss, const I& long_input) {
    const auto model =
        Pipeline<AutoEncoder, H, L, I, Cpu<Fp64>>::load(tiny(family), head, loss, long_input, Cpu<Fp64>{1});
    const std::vector<ClozeExample> examples = tiny_cloze();
    return model.check_gradients(std::span(examples).first(1)).error;
  };
  const MaskedLm pet{MaskedLm::Objective::all_options};
  CHECK(error(Ranker{}, CrossEntropy{}, WindowMin{72}) < 1e-5);
  CHECK(error(pet, CrossEntropy{}, WindowMin{72}) < 1e-5);
  CHECK(error(Discriminator{}, BiTempered{}, AutoDenoise{72}) < 1e-5);
  CHECK(error(Ranker{}, BiTempered{.t2 = 0.8}, Truncate{40}) < 1e-5);
  CHECK(error(MaskedLm{}, BiTempered{}, UpperAttention{72}) < 1e-5);
  CHECK(Pipeline<AutoEncoder, Span, BiTempered, Cpu<Fp64>>::load(tiny(family), Cpu<Fp64>{1})
            .check_gradients(tiny_span())
            .error < 1e-5);
}

TEST_CASE("upper attention has the gradient of finite differences once it has left its start") {
  // At the start W_Q is 0, and so the keys would have no gradient to check.
  using Upper = Pipeline<Bert<>, Discriminator, UpperAttention, Cpu<Fp64>>;
  auto model = Upper::load(tiny("bert"), UpperAttention{40}, Cpu<Fp64>{1});
  model.fit(tiny_cloze(), {.epochs = 4, .learning_rate = 2e-2});
  // The check below resolves 1e-8.
  REQUIRE(distance(model.gradients(tiny_cloze()).by_name.at("upper_attention.key.weight")) > 1e-5);
  CHECK(model.check_gradients(tiny_cloze()).error < 1e-5);
}

TEST_CASE("upper attention starts as the mean over the windows") {
  // The ranker is linear, so the mean of its inputs gives the mean of its logits.
  const TemporaryFolder folder;
  auto ranker = Pipeline<Bert<>, Ranker>::load(tiny("bert"));
  ranker.fit(tiny_cloze(), {.learning_rate = 1e-2});
  ranker.save(folder.path());
  auto upper = Pipeline<Bert<>, Ranker, UpperAttention, Cpu<Fp32>>::load(folder.path(),
                                                                         UpperAttention{.max_length = 14});
  upper.fit(tiny_cloze(), {.epochs = 1, .learning_rate = 0});

  const auto alone = Pipeline<Bert<>, Ranker, Cpu<Fp32>>::load(folder.path());
  const auto asking = [](const std::string& context) {
    return ClozeExample{.question = "@placeholder", .context = context, .options = {"a", "i"}};
  };
  std::string whole;
  std::vector<double> mean(2);
  for (const std::string& window : {std::string(10, '.'), std::string(10, ','), std::string(4, '!')}) {
    whole += window;
    for (const std::size_t option : {0, 1}) mean[option] += alone.predict(asking(window)).logits[option] / 3;
  }
  CHECK(largest_difference(upper.predict(asking(whole)).logits, mean) < 1e-5);
  CHECK(largest_difference(alone.predict(asking(whole)).logits, mean) > 1e-3);
}

TEST_CASE("evidence in the last window is learnt by WindowMin and UpperAttention, and unseen by Truncate") {
  const std::vector<ClozeExample> examples = evidence_at_the_end();
  const auto accuracy = [&]<class I>(const I& long_input) {
    auto model = Pipeline<Bert<>, Discriminator, I>::load(tiny("bert"), long_input);
    model.fit(examples, {.epochs = 150, .learning_rate = 5e-3, .dropout = 0});
    return model.evaluate(examples).accuracy;
  };
  CHECK(accuracy(WindowMin{24}) == 100);
  CHECK(accuracy(UpperAttention{24}) == 100);
  CHECK(accuracy(Truncate{24}) == 50);
}

TEST_CASE("a model saved with upper attention reloads with it, and refuses to answer without it") {
  using Upper = Pipeline<Electra<>, Discriminator, UpperAttention>;
  auto model = Upper::load(tiny("electra"), UpperAttention{40});
  CHECK_THROWS_WITH(model.predict(tiny_cloze()), ContainsSubstring("lacks upper_attention.query.weight"));
  model.fit(tiny_cloze(), {.learning_rate = 1e-2});
  const TemporaryFolder folder;
  model.save(folder.path());
  CHECK(outputs_of(Upper::load(folder.path()).predict(tiny_cloze())) ==
        outputs_of(model.predict(tiny_cloze())));
  CHECK_THROWS_WITH(Upper::with<WindowMin>::load(folder.path()).predict(tiny_cloze()),
                    ContainsSubstring("load it with that policy"));
}

TEST_CASE("the gradient is the same in any micro-batches, with or without recomputation") {
  const std::string long_input = GENERATE("window-min", "upper-attention");
  const std::string head_name = GENERATE("discriminator", "ranker", "masked-lm");
  const AnyClozeHead head = *ClozeHeads::find(head_name);
  AnyLongInput policy = *LongInputs::find(long_input);
  policy.max_length = 40;
  const Network network(Checkpoint::open(tiny("albert")), AnyEncoder::of(AutoEncoder{}), head,
                        Cpu<Fp64>{1}.open(), policy.fusion);
  const ClozeTask task(head, policy, network);
  const TrainingSet set = task.training_set(tiny_cloze(), CrossEntropy::evaluate);
  for (const MicroBatching batching : {MicroBatching{40}, {100}, {40, true}})
    CHECK(gradient_gap(network, set, batching) < 1e-12);
  CHECK(gradient_gap(network, set, {network.device().info().token_budget, true}) == 0);
}

TEST_CASE("PET's loss is a hinge on the longest option's masks, or for single pieces a cross-entropy") {
  const auto model =
      Pipeline<Bert<>, MaskedLm, Cpu<Fp64>>::load(tiny("bert"), MaskedLm{MaskedLm::Objective::all_options});
  ClozeExample example{
      .question = "the @placeholder .", .context = "a garden", .options = {"a", "i", "the"}, .label = 1};
  CHECK_THAT(model.gradients(std::span(&example, 1)).loss,
             WithinAbs(-std::log(model.predict(example).probabilities[1]), 1e-9));

  // Under three masks, s("a") = ln q_0(a). The scores of three-piece options give it up to the other two
  // terms, and those cancel against the gold option's.
  example.options = {"a . .", "i . .", "the , !"};
  const std::vector<double> s = model.predict(example).scores;
  const double hinge = std::max(0.0, 1 - s[1] + s[0]) + std::max(0.0, 1 - s[1] + s[2]);
  REQUIRE(hinge > 0);
  CHECK_THAT(model.gradients(std::span(&example, 1)).loss, WithinAbs(hinge, 1e-9));
  example.options = {"a", "i", "the , !"};
  const double whole = model.gradients(std::span(&example, 1)).loss;
  // "the , !" has two more terms, each far below -1, so only "a" can fall within the margin.
  CHECK_THAT(whole, WithinAbs(std::max(0.0, 1 - s[1] + s[0]), 1e-9));
  example.label = 0;
  CHECK_THAT(model.gradients(std::span(&example, 1)).loss, WithinAbs(std::max(0.0, 1 - s[0] + s[1]), 1e-9));
}

TEST_CASE("erased and static pipelines agree exactly under every cloze method") {
  const auto agree = [&]<class H, class L, class O, class I>(H, L, O, I long_input) {
    auto typed = Pipeline<Electra<>, H, L, O, I>::load(tiny("electra"), long_input);
    AnyLongInput erased_input = *LongInputs::find(I::name);
    erased_input.max_length = long_input.max_length;
    auto erased = AnyClozePipeline::load(tiny("electra"), *ClozeHeads::find(H::name), *Losses::find(L::name),
                                         *Optimizers::find(O::name), erased_input, AnyBackend::of(Cpu<>{}));
    const FitOptions options{.epochs = 2, .learning_rate = 1e-4, .batch_size = 4};
    CHECK(typed.fit(tiny_cloze(), options).losses == erased.fit(tiny_cloze(), options).losses);
    CHECK(outputs_of(typed.predict(tiny_cloze())) == outputs_of(erased.predict(tiny_cloze())));
  };
  agree(Discriminator{}, Bce{}, Adam{}, WindowMin{40});
  agree(Ranker{}, CrossEntropy{}, Adam{}, Truncate{40});
  agree(MaskedLm{}, BiTempered{}, Adam{}, Truncate{40});
  agree(Discriminator{}, Bce{}, RecAdam{}, UpperAttention{40});
  agree(Discriminator{}, BiTempered{}, RecAdam{}, AutoDenoise{40});
}

TEST_CASE("O2U's rate is a falling sawtooth") {
  const std::array expected{4.02e-5, 3.04e-5, 2.06e-5, 1.08e-5, 1e-6};
  for (Index epoch = 0; epoch < 10; ++epoch)
    CHECK_THAT(cyclic_rate({}, epoch), WithinAbs(expected[epoch % 5], 1e-15));
  const Stage cycles =
      cycling(fitting("", std::vector<bool>(100, true), AnyOptimizer::of(RecAdam{}), {.batch_size = 32}),
              {.cycles = 2});
  CHECK(cycles.optimizer.name == "adam");
  CHECK(cycles.steps == 70);
  CHECK(cycles.rate(6) == cyclic_rate({}, 0));
  CHECK(cycles.rate(7) == cyclic_rate({}, 1));
}

TEST_CASE("O2U drops the worst gold fragments, but never a question's best, and no other sample") {
  const auto gold = [](std::size_t example, std::size_t windows) {
    return SampleOrigin{.example = example, .windows = windows, .gold = true};
  };
  const std::vector origins{gold(0, 2), gold(0, 2), gold(1, 1), SampleOrigin{.example = 1, .windows = 2},
                            gold(2, 3), gold(2, 3), gold(2, 3)};
  const std::vector<double> totals{7, 8, 9, 10, 1, 5, 2};
  const std::vector<bool> all(7, true);
  const Denoised fragments = denoise(origins, all, totals, {.drop = 0.4});
  CHECK(fragments.keeps == std::vector{true, false, true, true, true, false, true});
  CHECK(fragments.suspects.front().excess_loss == 10 - 6);
  CHECK(denoise(origins, all, totals, {.drop = 0.2, .candidates = O2u::Candidates::all}).keeps ==
        std::vector{true, true, false, false, true, true, true});
}

TEST_CASE("AutoDenoise labels every fragment, and starts again from the pretrained values") {
  using Denoising = Pipeline<Bert<>, Discriminator, AutoDenoise, BiTempered>;
  const auto run = [](const O2u& o2u) {
    return Denoising::load(tiny("bert"), AutoDenoise{.max_length = 24, .o2u = o2u})
        .fit(evidence_at_the_end(), {.learning_rate = 1e-3});
  };
  const FitReport report = run({.drop = 0.3});
  CHECK(report.samples == 12);  // Two questions, two options and three windows.
  CHECK(report.suspects.size() == 12);
  CHECK(std::ranges::count(report.suspects, true, &Suspect::dropped) == 2);
  CHECK(run({.max_rate = 1e-2, .drop = 0}).losses == run({.cycle_epochs = 1, .drop = 0}).losses);
  CHECK(run({.drop = 0}).losses != report.losses);
}

TEST_CASE("O2U finds flipped labels") {
  // The passage is the answer, among some noise.
  std::vector<ClozeExample> examples;
  for (std::size_t i = 0; i < 60; ++i) {
    std::string context = i % 2 == 0 ? "a a a" : "i i i";
    for (std::size_t j = 0; j < 3; ++j) context += ".,!?"[RandomKey{i}[j].bits % 4];
    examples.push_back({.id = std::to_string(i),
                        .question = "@placeholder",
                        .context = context,
                        .options = {"a", "i"},
                        .label = (i + (i % 5 == 0 ? 1 : 0)) % 2});
  }
  const O2u o2u{.max_rate = 3e-3, .drop = 0.2, .candidates = O2u::Candidates::all};
  auto model =
      Pipeline<Bert<>, Discriminator, AutoDenoise, BiTempered>::load(tiny("bert"), AutoDenoise{.o2u = o2u});
  const FitReport report =
      model.fit(examples, {.epochs = 25, .learning_rate = 5e-3, .batch_size = 16, .dropout = 0});
  const auto flipped = [](const Suspect& suspect) {
    return suspect.dropped && std::stoi(suspect.id) % 5 == 0;
  };
  CHECK(std::ranges::count_if(report.suspects, flipped) >= 0.6 * 24);  // Three times chance.
}

TEST_CASE("a dialogue is read newest turn first, and loses its oldest turns") {
  const auto model = load_tiny<Span>(tiny("bert"));
  const SharedText passage = tiny_span().front().context;
  const std::vector<Turn> turns{{"user", "hi"}, {"agent", "yes?"}};
  const Answer from_turns = model.predict({.question = "who?", .context = passage, .dialogue = turns});
  CHECK(from_turns.score ==
        model.predict({.question = "user: who? agent: yes? user: hi", .context = passage}).score);
  CHECK_FALSE(from_turns.question_cut);

  std::vector<Turn> long_talk(500, Turn{"agent", "a"});
  long_talk.back().utterance = "i";
  const Answer cut = model.predict({.context = passage, .dialogue = long_talk});
  CHECK(cut.question_cut);
  long_talk.front().utterance = "the";
  CHECK(model.predict({.context = passage, .dialogue = long_talk}).score == cut.score);
  long_talk.back().utterance = "the";
  CHECK(model.predict({.context = passage, .dialogue = long_talk}).score != cut.score);
}

TEST_CASE("folds are even, keep a passage's questions together, and predict each example once, unseen") {
  std::vector<SpanExample> examples(100);
  for (std::size_t i = 0; i < examples.size(); ++i)
    examples[i] = {.id = std::to_string(i), .context = std::to_string(RandomKey{i}[0].bits % 40)};
  const std::vector<std::string> ids =
      cross_validate(examples, 8, 0, [](int, const auto& train, const auto& held_out) {
        CHECK(train.size() + held_out.size() == 100);
        CHECK((held_out.size() == 12 || held_out.size() == 13));
        std::vector<std::string> own;
        for (const SpanExample& example : held_out) {
          CHECK(std::ranges::none_of(train, [&](const SpanExample& other) {
            return other.context.view() == example.context.view();
          }));
          own.push_back(example.id);
        }
        return own;
      });
  CHECK(std::ranges::equal(ids, examples, {}, {}, &SpanExample::id));
  CHECK(assign_folds(examples, 8, 0) != assign_folds(examples, 8, 1));
  CHECK_THROWS_WITH(assign_folds(examples, 50), ContainsSubstring("different passages"));
}

}  // namespace legere::test
