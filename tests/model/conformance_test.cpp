// Every family under every head, against what transformers computed (tests/oracles/make_model_fixtures.py).
#include "tiny_models.hpp"

namespace legere::test {
namespace {

struct Expected {
  Weights file;
  std::string head;

  std::vector<double> operator[](const std::string& name) const { return values_of(file, head + "/" + name); }

  std::size_t count(const std::string& kind) const {
    return std::ranges::count_if(
        file.names(), [&](const std::string& name) { return name.starts_with(head + "/" + kind); });
  }
};

template <class Check>
void for_each_model(const Check& check) {
  for (const std::string family : {"bert", "electra", "roberta", "albert", "distilbert"}) {
    const auto with = [&]<class H>(H) {
      CAPTURE(family, H::name);
      check(H{}, tiny(family), Expected{Weights::open(tiny(family) / "expected"), std::string(H::name)});
    };
    with(Discriminator{});
    with(MaskedLm{});
    with(Span{});
  }
}

/// Adding one vector to every key shifts all of a query's scores alike, as does a bias on all of a span's
/// logits: such gradients are 0, and all that either side computes for them is rounding.
bool is_zero_in_theory(const std::vector<double>& gradient) { return distance(gradient) < 1e-6; }

}  // namespace

TEST_CASE("fp32 outputs are within 1e-4 of transformers'") {
  for_each_model([]<class H>(H, const auto& folder, const Expected& expected) {
    CHECK(largest_difference(outputs_of(load_tiny<H>(folder).predict(tiny_examples<H>())),
                             expected["outputs"]) < 1e-4);
  });
}

TEST_CASE("every token's span logits are within 1e-4 of transformers'") {
  const std::string family = GENERATE("bert", "electra", "roberta", "albert", "distilbert");
  const Network network(Checkpoint::open(tiny(family)), AnyEncoder::of(AutoEncoder{}), AnyHead::of(Span{}),
                        Cpu<Fp32>{}.open());
  const SpanExample example = tiny_span().front();
  const Tokenizer& tokenizer = network.tokenizer();
  const TokenIds question = tokenizer.encode(example.question).ids;
  const std::size_t room = 72 - Sequence::pair(tokenizer.pair_template(), question, {}).ids.size();
  const std::vector sequences{Sequence::pair(tokenizer.pair_template(), question,
                                             slice(tokenizer.encode(example.context).ids, {0, room}))};
  BatchLogits logits = network.runner().start(sequences, {});
  logits.fetch();
  const std::span<const double> found = logits.by_sequence(false).front().values;
  CHECK(largest_difference(
            found, Expected{Weights::open(tiny(family) / "expected"), "span"}["first_window_logits"]) < 1e-4);
}

TEST_CASE("every gradient is within 1e-3 of transformers', relatively") {
  for_each_model([]<class H>(H, const auto& folder, const Expected& expected) {
    const Gradients found = load_tiny<H>(folder).gradients(tiny_examples<H>());
    CHECK_THAT(found.loss, WithinAbs(expected["losses"][0], 1e-4));
    CHECK(found.by_name.size() == expected.count("gradient/"));
    for (const auto& [name, gradient] : found.by_name) {
      INFO(name);
      const std::vector<double> wanted = expected["gradient/" + name];
      REQUIRE(gradient.size() == wanted.size());
      CHECK((is_zero_in_theory(wanted) ? is_zero_in_theory(gradient)
                                       : distance(gradient, wanted) < 1e-3 * distance(wanted)));
    }
  });
}

TEST_CASE("ten optimizer steps follow PyTorch's AdamW with clipping, warm-up and decay") {
  for_each_model([]<class H>(H, const auto& folder, const Expected& expected) {
    auto model = load_tiny<H>(folder);
    const FitReport report =
        model.fit(tiny_examples<H>(),
                  {.epochs = 10, .learning_rate = 2e-3, .batch_size = 100, .dropout = 0, .warm_up = 0.2});
    CHECK(largest_difference(report.losses, expected["losses"]) < 1e-4);
    CHECK(largest_difference(outputs_of(model.predict(tiny_examples<H>())), expected["trained_outputs"]) <
          1e-3);

    const TemporaryFolder saved;
    model.save(saved.path());
    const Weights before = Weights::open(folder);
    const Weights after = Weights::open(saved.path());
    for (const std::string& name : after.names()) {
      if (is_zero_in_theory(expected["gradient/" + name])) continue;
      INFO(name);
      CHECK_THAT(distance(values_of(after, name), values_of(before, name)),
                 WithinRel(expected["distance/" + name][0], 1e-3));
    }
  });
}

TEST_CASE("in fp64 every tensor's gradient equals finite differences, with dropout on") {
  for_each_model([]<class H>(H, const auto& folder, const Expected&) {
    const GradientCheck worst = load_tiny<H, Cpu<Fp64>>(folder).check_gradients(tiny_examples<H>());
    INFO(worst.tensor);
    CHECK(worst.error < 1e-5);
  });
}

TEST_CASE("the gradient checker finds a wrong gradient") {
  struct Halved {
    std::string_view name = "halved";
    static double evaluate(std::span<const double> logits, std::size_t target, std::span<double> gradient) {
      return softmax_loss(logits, target, gradient) / 2;
    }
  };
  const auto model = Pipeline<Bert<>, Span, Halved, Cpu<Fp64>>::load(tiny("bert"));
  CHECK_THAT(model.check_gradients(std::vector{tiny_span()[1]}).error, WithinAbs(0.5, 1e-3));
}

TEST_CASE("bf16 follows fp32 in outputs, gradients and training") {
  for_each_model([]<class H>(H, const auto& folder, const Expected& expected) {
    auto model = load_tiny<H, Cpu<Bf16>>(folder);
    const std::vector<double> outputs = outputs_of(model.predict(tiny_examples<H>()));
    CHECK(distance(outputs, expected["outputs"]) < 0.03 * distance(expected["outputs"]));
    CHECK(largest_difference(outputs, expected["outputs"]) > 1e-4);  // It really is bf16.

    // Among windows that nearly tie, rounding may pick another; the last example has only one window.
    const std::vector one{tiny_examples<H>().back()};
    const Gradients exact = load_tiny<H>(folder).gradients(one);
    std::vector<double> all_exact;
    std::vector<double> all_found;
    for (const auto& [name, gradient] : model.gradients(one).by_name) {
      all_found.append_range(gradient);
      all_exact.append_range(exact.by_name.at(name));
    }
    CHECK(distance(all_found, all_exact) < 0.05 * distance(all_exact));

    const FitReport report =
        model.fit(tiny_examples<H>(),
                  {.epochs = 10, .learning_rate = 2e-3, .batch_size = 100, .dropout = 0, .warm_up = 0.2});
    CHECK(distance(report.losses, expected["losses"]) < 0.03 * distance(expected["losses"]));
  });
}

}  // namespace legere::test
