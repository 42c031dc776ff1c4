// Finding wrong labels with O2U (Wang et al. 2021, section 3.2, after Huang et al. 2019).
//
//     S_i = Σ_epochs (loss_i - mean loss)
//
// While the learning rate cycles, the model keeps forgetting what only memorising could teach it. So a wrong
// label gathers more loss than a right one. Every fifth label here is wrong.
#include "lesson.hpp"

int main() {
  using namespace lesson;
  std::vector<ClozeExample> train = stories(300, "x.", 1);
  for (std::size_t i = 0; i < train.size(); i += 5) train[i].label = (*train[i].label + 1 + i % 3) % 4;

  const ToyCheckpoint toy;
  const O2u o2u{.max_rate = 2e-3, .cycle_epochs = 3, .drop = 0.2, .candidates = O2u::Candidates::all};
  auto model = Pipeline<Electra<>, MaskedLm, AutoDenoise, Exact>::load(toy, exact, AutoDenoise{.o2u = o2u});
  const FitReport report = model.fit(train, {.learning_rate = 2e-3, .batch_size = 8});

  Chart chart{"O2U's ranking",
              "samples, the most suspect first",
              "wrong labels among them",
              {{"O2U"}, {"chance", {{0, 0}, {300, 60}}}}};
  int wrong = 0;
  int wrong_and_dropped = 0;
  for (const Suspect& suspect : report.suspects) {
    wrong += suspect.example % 5 == 0 ? 1 : 0;
    if (suspect.dropped) wrong_and_dropped = wrong;
    chart.lines[0].points.push_back({chart.lines[0].points.size() + 1.0, 1.0 * wrong});
  }
  const ClozeExample& worst = train[report.suspects[0].example];
  std::cout << "The most suspect: \"" << worst.context << "\" labelled " << feelings[*worst.label] << "\n"
            << decimals(wrong_and_dropped / 0.6, 1) << " % of the dropped samples had a wrong label.\n";
  draw("o2u.svg", chart);
  conclude(wrong_and_dropped > 50, "the loss that a sample gathers tells whether its label is wrong.");
}
