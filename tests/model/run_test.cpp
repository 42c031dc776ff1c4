// A run that is left alone: saving, resuming, memory, and what it watches.
#include "tiny_models.hpp"

namespace legere::test {
namespace {

/// It has all the state that a run can have: three stages, an anchor, new tensors, dropout and a best model.
FitReport fit_with_everything(const std::filesystem::path& folder,
                              const std::function<void(FitOptions&)>& change = {}) {
  FitOptions options{.epochs = 2,
                     .learning_rate = 1e-2,
                     .batch_size = 5,
                     .keep = FitOptions::Keep::least_loss,
                     .dev_every = 1,
                     .folder = {folder}};
  if (change) change(options);
  auto model = Pipeline<Bert<>, Ranker, AutoDenoise, BiTempered, RecAdam, Cpu<Fp32>>::load(
      tiny("bert"), AutoDenoise{.max_length = 30, .o2u = {.max_rate = 1e-3, .cycle_epochs = 2, .drop = 0.3}},
      RecAdam{.gamma = 50}, Cpu<Fp32>{1});
  return model.fit(tiny_cloze(), tiny_cloze(), options);
}

std::function<void(FitOptions&)> stopping_after(int passes) {
  return [passes](FitOptions& options) {
    options.should_stop = [left = passes]() mutable { return left-- <= 0; };
  };
}

std::vector<Json> log_without_times(const std::filesystem::path& folder) {
  std::vector<Json> lines;
  std::istringstream text(read_file(folder / "legere-run/log.jsonl"));
  for (std::string line; std::getline(text, line);) lines.emplace_back(Json::parse(line)).erase("seconds");
  return lines;
}

std::vector<std::string> files_in(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder))
    names.push_back(entry.path().filename().string());
  std::ranges::sort(names);
  return names;
}

}  // namespace

TEST_CASE(
    "a run that is stopped again and again ends with the bits, the log and the suspects of an unbroken one") {
  const TemporaryFolder folder;
  const FitReport unbroken = fit_with_everything(folder / "whole");
  const int passes = GENERATE(8, 9, 11);
  int stops = 0;
  for (; stops < 200; ++stops) {
    try {
      const FitReport resumed = fit_with_everything(folder / "broken", stopping_after(passes));
      CHECK(resumed.losses == unbroken.losses);
      break;
    } catch (const Interrupted& stop) {
      CHECK_THAT(stop.what(), ContainsSubstring("saved after step"));
    }
  }
  CHECK(stops >= 3);
  for (const char* file : {"model.safetensors", "legere-run/suspects.jsonl"})
    CHECK((read_file(folder / "broken" / file) == read_file(folder / "whole" / file)));
  CHECK(log_without_times(folder / "broken") == log_without_times(folder / "whole"));
  CHECK(files_in(folder / "broken/legere-run") ==
        std::vector<std::string>{"log.jsonl", "run.json", "suspects.jsonl"});
}

TEST_CASE("a run saved in format 1 resumes") {
  const TemporaryFolder folder;
  std::filesystem::copy(fixture("saved/run-format-1"), folder / "old",
                        std::filesystem::copy_options::recursive);
  Index resumed_at = 0;
  const FitReport resumed = fit_with_everything(folder / "old", [&](FitOptions& options) {
    options.on_plan = [&](const FitPlan& plan) { resumed_at = plan.steps_done; };
  });
  CHECK(resumed_at > 0);
  CHECK(largest_difference(resumed.losses, fit_with_everything(folder / "new").losses) < 1e-3);
}

TEST_CASE("changed settings or data are refused by name, and the save is still there") {
  const TemporaryFolder folder;
  using Model = Pipeline<Bert<>, Span>;
  const auto fit = [&](Model model, const std::vector<SpanExample>& examples, FitOptions options) {
    options.folder.path = folder.path();
    return model.fit(examples, options);
  };
  const Model model = Model::load(tiny("bert"));
  FitOptions stopping;
  stopping_after(2)(stopping);
  CHECK_THROWS_AS(fit(model, tiny_span(), stopping), Interrupted);

  std::vector<SpanExample> edited = tiny_span();
  edited.back().question += "?";
  Model trained = model;
  trained.fit(tiny_span());
  CHECK_THROWS_WITH(fit(model, tiny_span(), {.epochs = 4}), ContainsSubstring("(epochs was 3 and is now 4)"));
  CHECK_THROWS_WITH(fit(model, edited, {}), ContainsSubstring("(the training data has changed)"));
  CHECK_THROWS_WITH(fit(trained, tiny_span(), {}), ContainsSubstring("(the starting model has changed)"));
  CHECK_THROWS_WITH(fit(Model::load(tiny("bert"), Adam{.weight_decay = 0.5}), tiny_span(), {}),
                    ContainsSubstring("adam weight_decay was 0.0 and is now 0.5"));
  CHECK(fit(model, tiny_span(), {.on_plan = [](const FitPlan& plan) { CHECK(plan.steps_done == 1); }})
            .losses.size() == 3);
}

TEST_CASE("a folder with a finished run, or with anything else, is not taken unasked, nor by two runs") {
  const TemporaryFolder folder;
  const FitReport first = fit_with_everything(folder / "run", [&](FitOptions& options) {
    options.on_plan = [&](const FitPlan&) {
      CHECK_THROWS_WITH(fit_with_everything(folder / "run"), ContainsSubstring("another run is using"));
    };
  });
  CHECK_THROWS_WITH(fit_with_everything(folder / "run"), ContainsSubstring("is not empty"));
  CHECK_THROWS_WITH(fit_with_everything(folder.path()), ContainsSubstring("is not empty"));
  CHECK(files_in(folder.path()) == std::vector<std::string>{"run"});

  const FitReport reused = fit_with_everything(folder / "run", [](FitOptions& options) {
    options.folder.reuse = true;
    options.should_stop = [] { return true; };
  });
  CHECK(reused.losses == first.losses);
  CHECK(reused.suspects.front().excess_loss == first.suspects.front().excess_loss);
  const FitReport replaced = fit_with_everything(folder / "run", [](FitOptions& options) {
    options.folder.overwrite = true;
    options.seed = 1;
  });
  CHECK(replaced.losses != first.losses);
}

TEST_CASE("the model that is kept is the best on dev, and patience stops a run that only gets worse") {
  // The dev labels contradict the training labels, so learning makes the dev loss rise.
  std::vector<ClozeExample> dev = tiny_cloze();
  for (ClozeExample& example : dev) example.label = (*example.label + 1) % example.options.size();
  const TemporaryFolder folder;
  FitOptions options{.epochs = 40,
                     .learning_rate = 5e-3,
                     .dropout = 0,
                     .keep = FitOptions::Keep::least_loss,
                     .dev_every = 2};
  if (GENERATE(false, true)) options.folder.path = folder.path();
  options.patience = 5;
  auto model = load_tiny<Discriminator>(tiny("bert"));
  const FitReport report = model.fit(tiny_cloze(), dev, options);
  CHECK(report.stopped_early);
  CHECK(std::ssize(report.losses) == report.kept->step + 10);
  CHECK(report.kept->loss == std::ranges::min(report.dev_scores, {}, &DevScore::loss).loss);
  CHECK_THAT(model.gradients(dev).loss, WithinAbs(*report.kept->loss, 1e-5));
  CHECK(model.evaluate(dev).accuracy == report.kept->score);
}

TEST_CASE("by default the best dev score is kept, the later among equals") {
  const RunState state{.dev_scores = {{1, 50}, {2, 70}, {3, 70}, {4, 60}}};
  CHECK(state.kept(FitOptions{}.keep)->step == 3);
  CHECK(state.kept(FitOptions::Keep::last)->step == 4);
  CHECK(state.out_of_patience(2));
  CHECK_FALSE(state.out_of_patience(3));
}

TEST_CASE("a loss that is stuck at chance is called out, and one that falls is not") {
  const TemporaryFolder folder;
  copy_changed("bert", folder / "deaf", [](const std::string& name, std::vector<double>& values) {
    if (name.ends_with("dense_prediction.weight")) std::ranges::fill(values, 0);
  });
  const auto warnings = [&](double learning_rate) {
    std::vector<std::string> said;
    load_tiny<Discriminator>(folder / "deaf")
        .fit(tiny_cloze(), {.epochs = 100,
                            .learning_rate = learning_rate,
                            .dropout = 0,
                            .on_warning = [&](const std::string& warning) { said.push_back(warning); }});
    return said;
  };
  const std::vector<std::string> stuck = warnings(1e-7);
  REQUIRE(stuck.size() == 1);
  CHECK_THAT(stuck.front(), ContainsSubstring("stuck at chance"));
  CHECK(warnings(5e-3).empty());
}

TEST_CASE("a loss that is not finite never reaches the weights") {
  struct Broken {
    std::string_view name = "broken";
    static double evaluate(std::span<const double> /*logits*/, std::size_t /*target*/,
                           std::span<double> /*gradient*/) {
      return NAN;
    }
  };
  CHECK_THROWS_WITH((Pipeline<Bert<>, Span, Broken>::load(tiny("bert")).fit(tiny_span())),
                    ContainsSubstring("the loss is not finite"));
}

TEST_CASE("micro-batches shrink to fit the memory, then blocks are recomputed, and then the run is refused") {
  const nn::Model large(Electra<>::describe(Config(fixture("models/electra-large.json"))),
                        Discriminator::network);
  const auto plan = [&](double gigabytes) {
    return MemoryPlan(large, {.token_budget = 2048, .on_host = false}, {4, 512, 32 * 512},
                      static_cast<Index>(gigabytes * 1e9));
  };
  CHECK(plan(20).choose().token_budget == 2048);
  const MicroBatching in_eight = plan(8).choose();
  CHECK((in_eight.token_budget >= 512 && in_eight.token_budget < 2048 && !in_eight.recompute));
  CHECK(plan(6).choose().recompute);
  CHECK(plan(6).fits(plan(6).choose()));
  CHECK_THROWS_WITH(plan(5).choose(), ContainsSubstring("training needs at least 5.7"));

  const TemporaryFolder folder;
  CHECK_THROWS_WITH(fit_with_everything(folder / "run", [](FitOptions& options) { options.memory = 0.01; }),
                    ContainsSubstring("may have 0.01 GB"));
  CHECK(std::filesystem::is_empty(folder.path()));
}

TEST_CASE("ranks' shares cover a batch once, in order, and cost about the same") {
  for (std::uint64_t trial = 0; trial < 100; ++trial) {
    const RandomKey key{trial};
    std::vector<int> costs(key[0].bits % 40);
    for (std::size_t i = 0; i < costs.size(); ++i) costs[i] = 1 + static_cast<int>(key[1][i].bits % 100);
    const int count = 1 + static_cast<int>(key[2].bits % 8);
    std::vector<int> joined;
    for (int index = 0; index < count; ++index) {
      const auto own = Ranks({index, count}).share(std::span<const int>(costs), std::identity{});
      joined.append_range(own);
      CHECK(std::accumulate(own.begin(), own.end(), 0) <=
            std::accumulate(costs.begin(), costs.end(), 0) / count + 101);
    }
    CHECK(joined == costs);
  }
}

}  // namespace legere::test
