// A threaded service, over the span model of Bachina et al. 2021, section 5:  argmax (start_s + end_e).
//
// A loaded pipeline is immutable while it predicts, so workers share one and need no lock. Each call then
// uses one thread, and a malformed request gets an error of its own.
#include <atomic>
#include <thread>

#include "lesson.hpp"

int main() {
  using namespace lesson;
  const ToyCheckpoint toy;
  auto trained = Pipeline<Electra<>, Span>::load(toy, Cpu<>{.threads = 1});
  trained.fit(story_questions(600, "x..", 1), {.epochs = 1, .learning_rate = 2e-3});
  const auto& reader = trained;

  std::vector<SpanExample> requests = story_questions(1000, "x..", 2);
  requests[7].context = "not UTF-8: \xFF";
  std::vector<Answer> replies(requests.size());
  {
    std::atomic<std::size_t> next = 0;
    std::vector<std::jthread> workers(4);
    for (std::jthread& worker : workers) {
      worker = std::jthread([&] {
        for (std::size_t i = next++; i < requests.size(); i = next++)
          replies[i] = reader.predict(requests[i], {.keep_going = true});
      });
    }
  }

  std::cout << requests[0].context << "  " << requests[0].question << "  " << replies[0].text << '\n'
            << replies[7].error << '\n';
  bool same = true;
  for (std::size_t i = 8; i < requests.size(); ++i)
    same = same && reader.predict(requests[i]).score == replies[i].score;
  conclude(same, "four workers give the answers of one, to the last bit.");
}
