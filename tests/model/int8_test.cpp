#include "tiny_models.hpp"

namespace legere::test {
namespace {

/// The outputs are pooled over the families, because one tiny model's may all lie near 0.
template <class H>
void check_int8_against_fp32() {
  const auto examples = tiny_examples<H>();
  std::vector<double> all_found;
  std::vector<double> all_exact;
  for (const std::string family : {"electra", "roberta", "albert", "bert", "distilbert"}) {
    CAPTURE(family, H::name);
    const std::vector<double> found = outputs_of(load_tiny<H>(tiny(family), Cpu<Int8>{3}).predict(examples));
    const std::vector<double> exact = outputs_of(load_tiny<H>(tiny(family)).predict(examples));
    CHECK(found != exact);
    std::ranges::copy(found, std::back_inserter(all_found));
    std::ranges::copy(exact, std::back_inserter(all_exact));

    const auto on_one_thread = load_tiny<H>(tiny(family), Cpu<Int8>{1});
    decltype(on_one_thread.predict(examples)) singly;
    singly.reserve(examples.size());
    for (const auto& example : examples) singly.push_back(on_one_thread.predict(example));
    CHECK(outputs_of(singly) == found);  // Bit for bit.
  }
  CAPTURE(H::name);
  CHECK(distance(all_found, all_exact) < 0.05 * distance(all_exact));
}

}  // namespace

TEST_CASE("int8 is near fp32, and an answer depends on neither its batch mates nor the threads") {
  check_int8_against_fp32<Span>();
  check_int8_against_fp32<Discriminator>();
  check_int8_against_fp32<MaskedLm>();
}

TEST_CASE("an int8 pipeline trains and saves in fp32, and then predicts in int8 again") {
  const FitOptions options{.learning_rate = 1e-3, .batch_size = 2, .max_steps = 3};
  auto quantized = load_tiny<Span>(tiny("bert"), Cpu<Int8>{1});
  auto exact = load_tiny<Span>(tiny("bert"), Cpu<Fp32>{1});
  CHECK(quantized.fit(tiny_span(), options).losses == exact.fit(tiny_span(), options).losses);
  const TemporaryFolder folder;
  quantized.save(folder / "quantized");
  exact.save(folder / "exact");
  const bool same_file =
      read_file(folder / "quantized/model.safetensors") == read_file(folder / "exact/model.safetensors");
  CHECK(same_file);
  CHECK(outputs_of(quantized.predict(tiny_span())) ==
        outputs_of(load_tiny<Span>(folder / "exact", Cpu<Int8>{}).predict(tiny_span())));
}

TEST_CASE("training in int8 has nearly fp32's gradient, on any number of threads") {
  for (const std::string family : {"electra", "roberta", "albert", "bert", "distilbert"}) {
    const auto gradient = [&](const auto& backend) {
      std::vector<double> all;
      for (const auto& [name, values] : load_tiny<Span>(tiny(family), backend).gradients(tiny_span()).by_name)
        all.append_range(values);
      return all;
    };
    const std::vector<double> exact = gradient(Cpu<Fp32>{});
    const std::vector<double> found = gradient(Cpu<Int8Training>{1});
    CAPTURE(family);
    // Released checkpoints are within 0.2 too. In fp32 the distance would be below 1e-5.
    CHECK_THAT(distance(found, exact) / distance(exact), WithinAbs(0.1, 0.099));
    const bool same = gradient(Cpu<Int8Training>{3}) == found;
    CHECK(same);
  }
}

TEST_CASE("training in int8 follows fp32's losses, saves in fp32, and is another run than fp32's") {
  const TemporaryFolder folder;
  FitOptions options{.epochs = 30, .learning_rate = 3e-3};
  const std::vector<double> exact = load_tiny<Span>(tiny("bert")).fit(tiny_span(), options).losses;
  options.folder.path = folder / "run";
  auto model = load_tiny<Span>(tiny("bert"), Cpu<Int8Training>{});
  const std::vector<double> found = model.fit(tiny_span(), options).losses;
  REQUIRE(exact.back() < 0.7 * exact.front());
  CHECK(distance(found, exact) < 0.02 * distance(exact));
  CHECK(outputs_of(model.predict(tiny_span())) ==
        outputs_of(load_tiny<Span>(folder / "run", Cpu<Int8>{}).predict(tiny_span())));
  options.folder.reuse = true;
  CHECK(load_tiny<Span>(tiny("bert"), Cpu<Int8Training>{}).fit(tiny_span(), options).losses == found);
  CHECK_THROWS_AS(load_tiny<Span>(tiny("bert"), Cpu<Int8>{}).fit(tiny_span(), options), Error);
}

}  // namespace legere::test
