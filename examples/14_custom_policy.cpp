// A policy of your own, in place of the truncation of Wang et al. 2021, section 3.1. It needs no edit to the
// library; docs/extending.md does the same for heads, losses and optimizers.
//
//     logit = min(D(F([question; the passage's start])), D(F([question; its end])))
#include "lesson.hpp"

namespace lesson {

/// Reads only a passage's two ends, where news stories tend to make their point.
struct BothEnds {
  static constexpr std::string_view name = "both-ends";

  static std::vector<TokenRange> windows(const Passage& passage) {
    if (passage.length <= passage.room) return {{0, passage.length}};
    return {{0, passage.room}, {passage.length - passage.room, passage.length}};
  }
};

}  // namespace lesson

int main() {
  using namespace lesson;
  static_assert(LongInput<BothEnds>);
  using Model = Pipeline<Electra<>, MaskedLm, BothEnds, Exact>;
  const ToyCheckpoint toy;
  auto model = Model::load(toy, exact);

  const auto long_stories = stories(2, "x" + std::string(99, '.'), 1);
  const GradientCheck check = model.check_gradients(long_stories);
  model.fit(long_stories);
  for (const auto& [bytes, scores] : model.predict(long_stories[0], {.window_scores = true}).windows)
    std::cout << "read bytes " << bytes.begin << " to " << bytes.end << " of "
              << long_stories[0].context.size() << '\n';
  conclude(check.error < 1e-5,
           "the new policy predicts and trains, with gradients that match finite differences.");
}
