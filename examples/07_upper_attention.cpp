// Upper attention (Wang et al. 2021, section 3.2, equation 5).
//
//     H_fuse = mean(A(H_1, ..., H_k))
//
// Equation 4 hears only each option's best fragment. Upper attention hears them all. In these stories two
// sentences betray one feeling and the third another, and each window holds one sentence.
#include "lesson.hpp"

int main() {
  using namespace lesson;
  using Model = Pipeline<Electra<>, Discriminator, WindowMin, Exact>;
  const ToyCheckpoint toy;
  auto start = Model::load(toy, exact, WindowMin{.max_length = 11});
  start.fit(stories(1600, "x", 1), {.epochs = 1, .learning_rate = 2e-3});
  start.save(toy, {.overwrite = true});

  const auto dev = stories(200, "xxo", 2);
  const auto accuracy_of = [&](auto model, const char* name) {
    model.fit(stories(200, "xxo", 3), {.epochs = 1, .learning_rate = 1e-3});
    std::cout << name << ": " << decimals(model.evaluate(dev).accuracy, 1) << " % right\n";
    return model.evaluate(dev).accuracy;
  };
  std::cout << "\"" << dev[0].context << "\" is a tale of " << feelings[*dev[0].label] << ".\n\n";
  const double best_window = accuracy_of(Model::load(toy, exact), "WindowMin");
  const double fused = accuracy_of(Model::with<UpperAttention>::load(toy, exact), "UpperAttention");
  conclude(fused > 95 && best_window < 80, "evidence that is spread over fragments needs them fused.");
}
