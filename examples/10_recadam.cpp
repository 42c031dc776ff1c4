// RecAdam and forgetting (Wang et al. 2021, section 3.3, after Chen et al. 2020).
//
//     L = λ(t) L_task + (1 - λ(t)) γ/2 |θ - θ*|²
//
// A model is "pretrained" on all four feelings, and then fine-tuned on tales of joy alone. Adam forgets the
// other three. RecAdam pulls the weights back towards θ* until λ has risen, which here is late in the run.
#include "lesson.hpp"

int main() {
  using namespace lesson;
  using Model = Pipeline<Electra<>, MaskedLm, Exact>;
  const ToyCheckpoint toy;
  auto pretrained = Model::load(toy, exact);
  pretrained.fit(stories(2000, "x..", 1), {.epochs = 1, .learning_rate = 2e-3, .batch_size = 8});
  pretrained.save(toy, {.overwrite = true});

  std::vector<ClozeExample> joy = stories(2400, "x..", 3);
  for (ClozeExample& story : joy) story.question = "a tale of @placeholder?";
  std::erase_if(joy, [](const ClozeExample& story) { return story.label != 0; });
  for (const ClozeExample& story : stories(200, "...", 4))
    joy.push_back({"", joy[0].question, story.context, feelings, 0});

  const auto old_task = stories(200, "x..", 2);
  Chart chart{"What is left of the old task", "step of fine-tuning", "accuracy on the old task, %"};
  const auto left_after_tuning = [&](auto model, const char* name) {
    const FitReport report = model.fit(joy, old_task,
                                       {.epochs = 1,
                                        .learning_rate = 2e-3,
                                        .batch_size = 8,
                                        .keep = FitOptions::Keep::last,
                                        .dev_every = 10});
    chart.lines.push_back(dev_curve(name, report, pretrained.evaluate(old_task).accuracy));
    std::cout << name << ": " << decimals(model.evaluate(joy).accuracy, 1) << " % on the new task, "
              << decimals(report.kept->score, 1) << " % on the old\n";
    return report.kept->score;
  };
  const double plain = left_after_tuning(Model::load(toy, exact), "Adam");
  const double recalled =
      left_after_tuning(Model::with<RecAdam>::load(toy, exact, RecAdam{.gamma = 100, .t0 = 100}), "RecAdam");
  draw("recadam.svg", chart);
  conclude(recalled > plain + 20,
           "the pull towards the pretrained weights keeps what fine-tuning does not need.");
}
