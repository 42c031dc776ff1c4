#include "tiny_models.hpp"

namespace legere::test {
namespace {

std::vector<double> losses_of(const FitOptions& options, int threads = 2) {
  return load_tiny<Span>(tiny("bert"), Cpu<Fp64>{threads}).fit(tiny_span(), options).losses;
}

}  // namespace

TEST_CASE("one seed gives one run, and another seed another") {
  const FitOptions options{.learning_rate = 1e-3, .batch_size = 2};
  FitOptions reseeded = options;
  reseeded.seed = 1;
  CHECK(losses_of(options) == losses_of(options));
  CHECK(largest_difference(losses_of(options, 1), losses_of(options, 3)) < 1e-10);
  CHECK(largest_difference(losses_of(options), losses_of(reseeded)) > 1e-2);
}

TEST_CASE("dropout is on in training, and differs from step to step") {
  const std::vector<double> with = losses_of({.epochs = 2, .learning_rate = 0});
  const std::vector<double> without = losses_of({.epochs = 2, .learning_rate = 0, .dropout = 0});
  CHECK_THAT(without[0], WithinAbs(without[1], 1e-12));
  CHECK(std::abs(with[0] - with[1]) > 1e-3);
}

TEST_CASE("with dropout on, a batch's gradient is the same however it is split or ordered") {
  const Network network(Checkpoint::open(tiny("bert")), AnyEncoder::of(AutoEncoder{}),
                        AnyHead::of(Discriminator{}), Cpu<Fp64>{}.open());
  const ClozeTask task(AnyClozeHead::of(Discriminator{}), AnyLongInput::of(WindowMin{}), network);
  const TrainingSet set = task.training_set(tiny_cloze(), Bce::evaluate);
  REQUIRE(set.size() == 6);
  const auto gradient = [&](const std::vector<std::vector<std::size_t>>& parts) {
    Learner learner = network.learner({});
    std::size_t samples = 0;
    for (const auto& part : parts) samples += part.size();
    for (const auto& part : parts) learner.accumulate(set, part, 1.0 / samples, nn::Noise{RandomKey{3}});
    return network.device().downloaded(learner.parameters().gradients());
  };
  const std::vector<double> whole = gradient({{0, 1, 2, 3, 4, 5}});
  CHECK(distance(whole) > 0.1);
  CHECK(largest_difference(gradient({{5, 0}, {3, 1}, {2, 4}}), whole) < 1e-12);

  // A batch of 32, as four of eight, and in uneven parts.
  const auto in_parts = [&](const std::vector<std::size_t>& sizes) {
    std::vector<std::vector<std::size_t>> parts;
    for (std::size_t next = 0; const std::size_t size : sizes) {
      for (auto& number : parts.emplace_back(size)) number = next++ % 6;
    }
    return gradient(parts);
  };
  CHECK(largest_difference(in_parts({8, 8, 8, 8}), in_parts({32})) < 1e-12);
  CHECK(largest_difference(in_parts({1, 18, 13}), in_parts({32})) < 1e-12);

  // Far more tokens than one micro-batch holds.
  std::vector<std::size_t> repeated(120);
  for (std::size_t i = 0; i < repeated.size(); ++i) repeated[i] = i % 6;
  CHECK(largest_difference(gradient({repeated}), whole) < 1e-12);
}

TEST_CASE("an epoch visits every sample once, a short last batch included, and max_steps cuts the run") {
  const std::vector<double> singly =
      losses_of({.epochs = 1, .learning_rate = 0, .batch_size = 1, .dropout = 0});
  const auto samples = static_cast<int>(singly.size());
  const std::vector<double> two =
      losses_of({.epochs = 1, .learning_rate = 0, .batch_size = samples - 1, .dropout = 0});
  REQUIRE(two.size() == 2);
  const double whole = load_tiny<Span>(tiny("bert"), Cpu<Fp64>{}).gradients(tiny_span()).loss;
  CHECK_THAT((two[0] * (samples - 1) + two[1]) / samples, WithinAbs(whole, 1e-12));
  CHECK(losses_of({.epochs = 9, .batch_size = 1, .max_steps = 3}).size() == 3);
}

TEST_CASE("training takes the answer limit and abstention from its data, and counts what it cannot teach") {
  const std::string marks(70, '!');
  const std::vector<SpanExample> examples{{.question = "a", .context = marks, .answers = {{{marks, 0}}}}};
  auto model = Pipeline<Bert<>, Span>::load(tiny("bert"));
  CHECK(model.fit(examples, {.epochs = 1}).unreachable == 0);
  CHECK(model.settings()["max_answer_length"] == 70);
  CHECK(model.settings()["no_answer"] == false);
  model.fit(tiny_span(), {.epochs = 1});
  CHECK(model.settings()["no_answer"] == true);
  CHECK(load_tiny<Span>(tiny("bert")).fit(examples, {.epochs = 1}).unreachable == 1);
}

TEST_CASE("RecAdam's steps are those of its three lines, worked one after another") {
  const auto device = Cpu<Fp64>{}.open();
  for (const auto& [gamma, expected] :
       {std::pair{5000.0, std::array{0.996883945753, 0.994460449271, 0.992675137913}},
        {50000.0, {0.968874336166, 0.951654658196, 0.941901977883}}}) {
    const RecAdam optimizer{.weight_decay = 0.01, .gamma = gamma, .t0 = 2, .k = 0.5};
    std::array<double, 1> m{};
    std::array<double, 1> v{};
    std::array value{1.0};
    for (int step = 0; step < 3; ++step) {
      std::array gradient{0.5 * std::pow(-0.5, step)};
      device->adam({optimizer.coefficients({.step = step + 1, .learning_rate = 1e-5}),
                    1,
                    host_tensor(gradient),
                    host_tensor(m),
                    host_tensor(v),
                    host_tensor(value),
                    {},
                    host_tensor(std::array{0.9})});
      CHECK_THAT(value[0], WithinAbs(expected[step], 1e-12));
    }
  }
}

TEST_CASE("RecAdam's annealing follows the run's length unless it is given") {
  for (const auto& [step, weight] : {std::pair{1, 0.006760},
                                     {100, 0.017986},
                                     {250, 0.075858},
                                     {500, 0.5},
                                     {750, 0.924142},
                                     {1000, 0.993307}}) {
    CHECK_THAT((RecAdam{.t0 = 500, .k = 0.01}.task_weight({.step = step})), WithinAbs(weight, 1e-6));
    CHECK_THAT(RecAdam{}.task_weight({.step = step, .total_steps = 2500}), WithinAbs(weight, 1e-6));
  }
  CHECK_THAT(RecAdam{}.task_weight({.step = 30, .total_steps = 100}), WithinAbs(0.924142, 1e-6));
  CHECK(RecAdam{.annealing = RecAdam::Annealing::linear}.task_weight({.step = 5, .total_steps = 100}) ==
        0.25);
  CHECK(RecAdam{.annealing = RecAdam::Annealing::constant}.task_weight({.total_steps = 100}) == 1);
}

TEST_CASE("RecAdam takes a learning rate and a gamma whose product is below 2, and no others") {
  const auto pull = [](double rate, double gamma) {
    return RecAdam{.gamma = gamma, .t0 = 1e9, .k = 1}
        .coefficients({.learning_rate = rate, .peak_learning_rate = rate})
        .pull;
  };
  CHECK_THAT(pull(1e-5, 5000), WithinAbs(0.05, 1e-12));
  CHECK_THAT(pull(1e-5, 50000), WithinAbs(0.5, 1e-12));
  CHECK_THAT(pull(5e-5, 5000), WithinAbs(0.25, 1e-12));
  CHECK_THROWS_WITH(pull(5e-5, 50000), ContainsSubstring("RecAdam diverges"));
}

TEST_CASE("RecAdam holds pretrained tensors near their start, lets new ones go, and refuses to diverge") {
  const TemporaryFolder folder;
  copy_changed("bert", folder / "in", [](std::string& name, auto&) {
    if (name == "discriminator_predictions.dense_prediction.bias") name.clear();
  });
  const auto moved = [&](double gamma, const std::string& name) {
    // With k = 0, λ stays at 1/2.
    auto model = Pipeline<Bert<>, Discriminator, RecAdam, Cpu<Fp32>>::load(folder / "in",
                                                                           RecAdam{.gamma = gamma, .k = 0});
    model.fit(tiny_cloze(), {.epochs = 10, .learning_rate = 1e-4, .dropout = 0});
    model.save(folder / "out");
    const Weights before = Weights::open(folder / "in");
    return distance(values_of(Weights::open(folder / "out"), name),
                    before.find(name) ? values_of(before, name) : std::vector<double>{});
  };
  const std::string old_tensor = "bert.embeddings.LayerNorm.bias";
  const std::string new_tensor = "discriminator_predictions.dense_prediction.bias";
  CHECK(moved(15000, old_tensor) < 0.3 * moved(0, old_tensor));
  CHECK_THAT(moved(15000, new_tensor), WithinRel(5e-4, 0.05));  // The sum of the ten learning rates.
  std::string warning;
  Pipeline<Bert<>, Span, RecAdam>::load(tiny("bert"))
      .fit(tiny_span(),
           {.learning_rate = 3e-4, .on_warning = [&](const std::string& text) { warning = text; }});
  CHECK_THAT(warning, ContainsSubstring("past their starting values"));
  CHECK_THROWS_WITH(moved(20000, old_tensor), ContainsSubstring("RecAdam diverges"));
}

TEST_CASE("a fit that fails or is cancelled leaves the pipeline as it was") {
  auto model = load_tiny<Span>(tiny("bert"));
  const std::vector<double> before = outputs_of(model.predict(tiny_span()));
  std::vector<SpanExample> shifted = tiny_span();
  *shifted[0].answers->front().start += 1;
  CHECK_THROWS_WITH(model.fit(shifted), ContainsSubstring("expected \"the red café\""));
  CHECK_THROWS_WITH(model.fit(tiny_span(), {.learning_rate = 1e30, .clip_norm = 0}),
                    ContainsSubstring("not finite"));
  CHECK_THROWS_WITH(model.fit(tiny_span(), {.epochs = 0}), "epochs must be at least 1, not 0");
  CHECK_THROWS_WITH(model.fit(std::vector<SpanExample>{{.question = "Who?"}}),
                    ContainsSubstring("have no \"answers\""));
  const auto cancel = [](const Progress& progress) { require(progress.done < 2, "cancelled"); };
  CHECK_THROWS_WITH(model.fit(tiny_span(), {.learning_rate = 1e-2, .on_progress = cancel}), "cancelled");
  CHECK(outputs_of(model.predict(tiny_span())) == before);
}

}  // namespace legere::test
