// Three ways to choose a word (Wang et al. 2021, section 3.1, equations 2 and 3, and section 5.1).
//
//     Discriminator   fill the blank, and ask whether that word looks replaced    logit = D(H^p)
//     Ranker          fill the blank, and score the whole sequence                logit = w · H_0
//     MaskedLm        mask the blank, and look up each option's probability       logit = ln q(option)
//
// The paper's discriminator wins because ELECTRA was pretrained on its very question. Here nothing is
// pretrained, so the curves show what each head asks the encoder to learn.
#include "lesson.hpp"

namespace lesson {

template <class H>
double learn_with_head(Chart& chart, int batch_size) {
  const ToyCheckpoint toy;
  const auto dev = stories(100, "x..", 2);
  auto model = Pipeline<Electra<>, H, Exact>::load(toy, exact);
  const FitReport report =
      model.fit(stories(2400, "x..", 1), dev,
                {.epochs = 1, .learning_rate = 2e-3, .batch_size = batch_size, .dev_every = 20});
  chart.lines.push_back(dev_curve(std::string(H::name), report, 25));

  const Choice choice = model.predict(dev[0]);
  std::cout << H::name << ": " << decimals(report.kept->score, 1) << " % right. Logits for the story:";
  for (std::size_t i = 0; i < feelings.size(); ++i)
    std::cout << " " << feelings[i] << " " << decimals(choice.logits[i], 1);
  std::cout << ", so " << choice.option << '\n';
  return report.kept->score;
}

}  // namespace lesson

int main() {
  using namespace lesson;
  std::cout << "\"" << stories(1, "x..", 2)[0].context << "\" is a tale of ...\n\n";
  Chart chart{"Three heads on the same stories", "step, of 8 stories", "dev accuracy, %"};
  // The discriminator's batch counts (story, option) pairs.
  const double least = std::min({learn_with_head<Discriminator>(chart, 32), learn_with_head<Ranker>(chart, 8),
                                 learn_with_head<MaskedLm>(chart, 8)});
  draw("cloze-heads.svg", chart);
  conclude(least > 90,
           "all three learn it. The discriminator chooses its lowest logit, and the others their highest.");
}
