// The least logit over fragments (Wang et al. 2021, section 3.2, equation 4).
//
//     logit = min_i D(F([question with the option; fragment i]))
//
// One fragment with the evidence is enough, so each option keeps its best. A score is the logit negated.
#include "lesson.hpp"

int main() {
  using namespace lesson;
  using Model = Pipeline<Electra<>, Discriminator, WindowMin, Exact>;
  const ToyCheckpoint toy;
  auto model = Model::load(toy, exact, WindowMin{.max_length = 15});  // Room for two sentences.
  model.fit(stories(2000, "x.", 1), {.epochs = 1, .learning_rate = 2e-3});
  model.fit(stories(200, "x.....", 3), {.epochs = 1, .learning_rate = 1e-3});
  model.save(toy, {.overwrite = true});

  const auto dev = stories(100, "x.....", 2);
  const Choice choice = model.predict(dev[0], {.window_scores = true});
  for (const std::string& feeling : feelings) std::cout << std::setw(6) << feeling;
  for (const auto& [bytes, scores] : choice.windows) {
    std::cout << '\n';
    for (const double score : scores) std::cout << std::setw(6) << decimals(score, 1);
    std::cout << "  " << dev[0].context.substr(bytes.begin, bytes.size());
  }
  const double all = model.evaluate(dev).accuracy;
  const double first = Model::with<Truncate>::load(toy, exact).evaluate(dev).accuracy;
  std::cout << "\nThe choice is " << choice.option << ".\n\nAccuracy: " << decimals(all, 1)
            << " with WindowMin, " << decimals(first, 1) << " with Truncate\n";
  conclude(all > 95 && first < 65,
           "truncating loses the evidence in two stories of three, and must guess there.");
}
