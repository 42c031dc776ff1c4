// Loading and saving.
#include <filesystem>

#include "tiny_models.hpp"

namespace legere::test {
namespace {

void drop_heads(std::string& name, std::vector<double>& /*values*/) {
  if (!name.starts_with("bert.")) name.clear();
}

void keep_all(std::string& /*name*/, std::vector<double>& /*values*/) {}

}  // namespace

TEST_CASE("a bare encoder with old tensor names loads as the same model") {
  const TemporaryFolder folder;
  copy_changed("bert", folder.path(), [](std::string& name, auto&) {
    if (name.starts_with("bert.")) name.erase(0, 5);
    if (name.ends_with("LayerNorm.weight")) name.replace(name.size() - 6, 6, "gamma");
    if (name.ends_with("LayerNorm.bias")) name.replace(name.size() - 4, 4, "beta");
  });
  CHECK(outputs_of(load_tiny<MaskedLm>(folder.path()).predict(tiny_cloze())) ==
        outputs_of(load_tiny<MaskedLm>(tiny("bert")).predict(tiny_cloze())));
}

TEST_CASE("ELECTRA ignores a stored projection that its config does not call for") {
  const TemporaryFolder folder;
  copy_changed("bert", folder.path(), [](std::string& name, auto&) {
    if (name.starts_with("bert.")) name.replace(0, 4, "electra");
    if (name.starts_with("cls.predictions.transform.dense"))
      name.replace(0, 31, "electra.embeddings_project");
  });
  change_config(folder / "config.json", {{"model_type", "electra"}, {"embedding_size", 24}});
  const auto model = load_tiny<Discriminator>(folder.path());
  CHECK(std::ranges::count(model.unused_tensors(), "electra.embeddings_project.weight") == 1);
  CHECK(outputs_of(model.predict(tiny_cloze())) ==
        outputs_of(load_tiny<Discriminator>(tiny("bert")).predict(tiny_cloze())));
}

TEST_CASE("a tied tensor may be stored under either of its names") {
  const TemporaryFolder folder;
  copy_changed("roberta", folder.path(), [](std::string& name, auto&) {
    if (name == "roberta.embeddings.word_embeddings.weight") name = "lm_head.decoder.weight";
    if (name == "lm_head.bias") name = "lm_head.decoder.bias";
  });
  CHECK(outputs_of(load_tiny<MaskedLm>(folder.path()).predict(tiny_cloze())) ==
        outputs_of(load_tiny<MaskedLm>(tiny("roberta")).predict(tiny_cloze())));
}

TEST_CASE(
    "a stored decoder is used only if it differs from the word table, and a zero twin of the bias never") {
  const bool differs = GENERATE(false, true);
  const TemporaryFolder folder;
  std::filesystem::copy(tiny("albert"), folder.path());
  const Weights weights = Weights::open(tiny("albert"));
  std::vector<TensorToWrite> tensors;
  const auto add = [&](const std::string& name, const std::string& source, bool zero) {
    const StoredTensor* tensor = weights.find(source);
    tensors.push_back({name, tensor->shape(), [=](std::span<float> out) {
                         tensor->read(0, out);
                         if (zero) std::ranges::fill(out, 0);
                       }});
  };
  for (const std::string& name : weights.names()) add(name, name, false);
  add("predictions.decoder.weight", "albert.embeddings.word_embeddings.weight", differs);
  add("predictions.decoder.bias", "predictions.bias", true);
  write_safetensors(folder / "model.safetensors", tensors);

  const ClozeExample example{.question = "@placeholder", .options = {"the"}};
  const double logit = load_tiny<MaskedLm>(folder.path()).predict(example).logits[0];
  const auto original = load_tiny<MaskedLm>(tiny("albert"));
  CHECK_THAT(logit,
             WithinAbs(differs ? -std::log(original.shape().vocabulary) : original.predict(example).logits[0],
                       1e-9));
}

TEST_CASE("prediction and saving refuse a missing head; training lists it and makes it") {
  const TemporaryFolder folder;
  copy_changed("bert", folder / "in", [](std::string& name, auto&) {
    if (name.starts_with("qa_") || name.starts_with("cls.")) name.clear();
  });
  auto model = load_tiny<Span>(folder / "in");
  CHECK(model.new_tensors() == std::vector<std::string>{"qa_outputs.weight", "qa_outputs.bias"});
  CHECK(model.unused_tensors().size() == 4);
  CHECK(model.unused_tensors().front() == "discriminator_predictions.dense.bias");
  CHECK_THROWS_WITH(model.predict(tiny_span()),
                    ContainsSubstring("has no trained span head (it lacks qa_outputs.weight)"));
  CHECK_THROWS_WITH(model.save(folder / "out"), ContainsSubstring("has no trained span head"));

  model.fit(tiny_span(), {.learning_rate = 0});
  CHECK(model.new_tensors().empty());
  model.save(folder / "out");
  const Weights saved = Weights::open(folder / "out");
  CHECK_THAT(distance(values_of(saved, "qa_outputs.weight")) / std::sqrt(48), WithinRel(0.02, 0.3));
  CHECK(distance(values_of(saved, "qa_outputs.bias")) == 0);
}

TEST_CASE("a checkpoint that disagrees with its config is refused by name") {
  const TemporaryFolder folder;
  const auto refusal = [&](const Json& changes) {
    std::filesystem::remove_all(folder / "model");
    copy_changed("bert", folder / "model", drop_heads);
    change_config(folder / "model/config.json", changes);
    try {
      load_tiny<Span>(folder / "model");
    } catch (const Error& error) {
      return std::string(error.what());
    }
    return std::string("loaded");
  };
  CHECK_THAT(refusal({{"num_hidden_layers", 3}}),
             ContainsSubstring("lacks the encoder's tensor bert.encoder.layer.2."));
  CHECK_THAT(refusal({{"intermediate_size", 1 << 24}}),
             ContainsSubstring("has shape [40, 24], but the config calls for [16777216, 24]"));
  CHECK_THAT(refusal({{"num_hidden_layers", 1e12}}),
             ContainsSubstring("num_hidden_layers must be a whole number from 1 to 512"));
  CHECK_THAT(refusal({{"num_attention_heads", 5}}),
             ContainsSubstring("5 heads do not divide the hidden size 24"));
  CHECK_THAT(refusal({{"hidden_size", "wide"}}),
             ContainsSubstring("config.json: hidden_size: type must be number"));
  CHECK_THAT(refusal({{"hidden_act", "swish"}}), ContainsSubstring("hidden_act is \"swish\""));
  CHECK_THAT(refusal({{"is_decoder", true}}), ContainsSubstring("runs only encoders"));
  CHECK_THAT(refusal({{"position_embedding_type", "relative_key"}}), ContainsSubstring("relative_key"));
  CHECK_THAT(refusal({{"model_type", "gpt2"}}),
             ContainsSubstring("legere has electra, roberta, albert, bert, distilbert"));
  CHECK_THAT(refusal({{"vocab_size", 10}}), ContainsSubstring("but the model only 10"));
}

TEST_CASE("damaged weights give an error, never an answer") {
  const TemporaryFolder folder;
  copy_changed("bert", folder.path(), [](const std::string& name, std::vector<double>& values) {
    if (name == "bert.encoder.layer.0.attention.self.query.weight") values[7] = NAN;
  });
  CHECK_THROWS_WITH(load_tiny<Span>(folder.path()).predict(tiny_span()), ContainsSubstring("not finite"));
  CHECK_THROWS_WITH((load_tiny<Span, Cpu<Bf16>>(folder.path()).predict(tiny_span())),
                    ContainsSubstring("not finite"));
}

TEST_CASE("a bf16 pipeline saves the checkpoint's own fp32 values, before and after a fit") {
  auto model = load_tiny<Span, Cpu<Bf16>>(tiny("bert"));
  if (GENERATE(false, true)) model.fit(tiny_span(), {.learning_rate = 0});
  const TemporaryFolder folder;
  model.save(folder.path());
  const Weights saved = Weights::open(folder.path());
  REQUIRE(saved.names().size() == 39);
  for (const std::string& name : saved.names())
    CHECK(values_of(saved, name) == values_of(Weights::open(tiny("bert")), name));
}

TEST_CASE("a saved model reloads with the same outputs and settings, which a policy outranks") {
  using Reader = Pipeline<Roberta<>, Span>;
  auto model = Reader::load(tiny("roberta"), SlidingWindow{.max_length = 60, .overlap = 7},
                            Span{.max_answer_length = 5});
  const FitReport report = model.fit(tiny_span(), tiny_span(), {.epochs = 2, .learning_rate = 1e-3});
  const TemporaryFolder folder;
  model.save(folder / "a/b");

  const Reader reloaded = Reader::load(folder / "a/b");
  CHECK(outputs_of(reloaded.predict(tiny_span())) == outputs_of(model.predict(tiny_span())));
  CHECK(reloaded.evaluate(tiny_span()).f1 == report.dev_scores.at(1).score);
  CHECK(reloaded.settings() == model.settings());
  const Json given{{"max_length", 60}, {"overlap", 7}, {"max_answer_length", 5}, {"no_answer", true}};
  for (const auto& [name, value] : given.items()) CHECK(reloaded.settings()[name] == value);
  const Json overridden =
      Reader::load(folder / "a/b", Span{.no_answer = false}, SlidingWindow{.overlap = 3}).settings();
  CHECK(overridden["no_answer"] == false);
  CHECK(overridden["overlap"] == 3);
  CHECK(overridden["max_length"] == 60);

  change_config(folder / "a/b/legere.json", {{"format", 2}});
  CHECK_THROWS_WITH(Reader::load(folder / "a/b"), ContainsSubstring("from a newer legere"));
}

TEST_CASE("a model saved in format 1 opens with its settings and its answers") {
  const auto model = Pipeline<Albert<>, Span, Cpu<Fp32>>::load(fixture("saved/format-1/model"));
  CHECK(model.settings()["max_length"] == 60);
  CHECK(model.settings()["no_answer"] == true);
  CHECK(model.evaluate(tiny_span()).exact == 100);
}

TEST_CASE("saving replaces legere's own model, even the one in use, but no other files unasked") {
  const TemporaryFolder folder;
  copy_changed("bert", folder.path(), keep_all);
  const std::string original = read_file(folder / "model.safetensors");
  auto model = load_tiny<Span>(folder.path());
  CHECK_THROWS_WITH(model.save(folder.path()), ContainsSubstring("is not part of a model that legere saved"));
  CHECK(read_file(folder / "model.safetensors") == original);
  CHECK(std::distance(std::filesystem::directory_iterator(folder.path()), {}) == 4);

  model.save(folder.path(), {.overwrite = true});
  model.fit(tiny_span(), {.learning_rate = 1e-3});
  model.save(folder.path());
  CHECK(outputs_of(load_tiny<Span>(folder.path()).predict(tiny_span())) ==
        outputs_of(model.predict(tiny_span())));
  CHECK_THROWS_WITH(model.save(folder / "config.json/inside"), ContainsSubstring("cannot save"));
}

}  // namespace legere::test
