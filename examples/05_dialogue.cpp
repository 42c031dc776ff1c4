// Dialogue history (Bachina et al. 2021, section 2.2).
//
//     question = turn_n turn_(n-1) ... turn_1
//
// The turns are read newest first. The turn to answer is then always at the same place, and a dialogue that
// is too long loses its oldest turns.
#include "lesson.hpp"

int main() {
  using namespace lesson;
  SpanExample example{
      .dialogue = {{"user", "My tap leaks."}, {"agent", "Do you rent?"}, {"user", "Yes. Who pays?"}}};
  std::cout << "The encoder reads: " << question_of(example).text << "\n\n";

  for (int turn = 0; turn < 10; ++turn) {
    example.dialogue.push_back({"agent", "Your landlord pays for that."});
    example.dialogue.push_back({"user", concat("And for leak ", turn + 2, "?")});
  }
  const auto [text, cut] = question_of(example);
  std::cout << "Twenty turns later: " << text.substr(0, 58) << " ... " << text.substr(text.size() - 36)
            << '\n';
  conclude(cut && text.starts_with("user: And for leak 11?") && !text.contains("tap"),
           "at 100 words the newest turn is still first, and the tap is forgotten.");
}
