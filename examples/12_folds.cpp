// Folds and ensembles (Wang et al. 2021, sections 4.2 and 4.3).
//
//     logit = mean_m logit_m
//
// Each fold's model is scored on the part that it did not see. Half-trained models err in different places,
// so the mean of their logits errs less.
#include "lesson.hpp"

int main() {
  using namespace lesson;
  using Model = Pipeline<Electra<>, MaskedLm, Exact>;
  const ToyCheckpoint toy;
  const auto train = stories(200, "x..", 1);
  const auto test = stories(400, "x..", 2);

  std::vector<Model> members;
  double mean = 0;
  const auto out_of_fold = cross_validate(train, 5, 0, [&](int fold, const auto& seen, const auto& held_out) {
    Model& model = members.emplace_back(Model::load(toy, exact));
    model.fit(
        seen,
        {.epochs = 3, .learning_rate = 2e-3, .batch_size = 8, .seed = static_cast<std::uint64_t>(fold)});
    std::cout << "fold " << fold << ": " << decimals(model.evaluate(test).accuracy, 1)
              << " % on the test set\n";
    mean += model.evaluate(test).accuracy / 5;
    return model.predict(held_out);
  });
  const double together = Ensemble(members).evaluate(test).accuracy;
  std::cout << "Out of fold, which needs no test set: "
            << decimals(Model::score(train, out_of_fold).accuracy, 1)
            << " %\nThe five together: " << decimals(together, 1) << " %\n";
  conclude(together > mean + 3, "an ensemble beats its average member.");
}
