// The span head and its windows (Bachina et al. 2021, sections 2.2 and 5).
//
//     (start_i, end_i) = W H_i + b        a span from s to e scores  start_s + end_e
//
// A passage that does not fit is read in windows that overlap. The scores are raw logits, so they compare
// across windows, and the best span of any window wins.
#include "lesson.hpp"

int main() {
  using namespace lesson;
  std::cout << "A passage of 32 tokens, with room for 12 and an overlap of 4:\n";
  for (const TokenRange window : covering_windows({.length = 32, .room = 12, .overlap = 4}))
    std::cout << "  " << std::string(window.begin, ' ') << std::string(window.size(), '=') << '\n';

  using Reader = Pipeline<Electra<>, Span, Exact>;
  const ToyCheckpoint toy;
  auto reader = Reader::load(toy, exact, SlidingWindow{.max_length = 19, .overlap = 4});
  reader.fit(story_questions(200, "x.......", 1), {.epochs = 1, .learning_rate = 2e-3});
  reader.save(toy, {.overwrite = true});

  const auto dev = story_questions(100, "x.......", 2);
  std::cout << "\n" << dev[0].context << "\n" << dev[0].question << '\n';
  for (const Candidate& span : reader.predict(dev[0], {.top_k = 2}).spans)
    std::cout << "  score " << decimals(span.score, 1) << "  " << span.text << '\n';

  const double windows = reader.evaluate(dev).exact;
  const double first_only = Reader::with<Truncate>::load(toy, exact).evaluate(dev).exact;
  std::cout << "\nExact match: " << decimals(windows, 1) << " with all windows, " << decimals(first_only, 1)
            << " with the first\n";
  conclude(windows > 95 && first_only < 50,
           "without windows, only the answers in the first 12 tokens are found.");
}
