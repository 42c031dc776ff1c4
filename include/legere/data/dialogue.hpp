// A dialogue as the question that the encoder reads (Bachina et al. 2021, section 2.2): its turns newest
// first, each as "role: utterance", cut to 100 words as in the DialDoc shared task. So the oldest turns go
// first.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "legere/data/examples.hpp"
#include "legere/data/records.hpp"
#include "legere/data/strings.hpp"

namespace legere {

struct QuestionText {
  std::string text{};
  bool cut = false;
};

/// `turns` come oldest first.
inline QuestionText dialogue_as_question(std::span<const Turn> turns) {
  constexpr std::size_t most_words = 100;
  std::vector<std::string> words;
  for (auto turn = turns.rbegin(); turn != turns.rend() && words.size() <= most_words; ++turn) {
    detail::append_words(words, turn->role + ": " + turn->utterance, most_words + 1);
  }
  QuestionText question{.cut = words.size() > most_words};
  if (question.cut) words.pop_back();
  for (const std::string& word : words) question.text.append(question.text.empty() ? "" : " ").append(word);
  return question;
}

inline QuestionText question_of(const SpanExample& example) {
  if (example.dialogue.empty()) return {example.question};
  if (example.question.empty()) return dialogue_as_question(example.dialogue);
  std::vector<Turn> turns = example.dialogue;
  turns.push_back({"user", example.question});
  return dialogue_as_question(turns);
}

namespace detail {

/// Beside a question, a field of the same name may hold anything else, and is then ignored as other fields
/// are.
inline bool is_dialogue(const Json& value) {
  return value.is_array() && std::ranges::all_of(value, [](const Json& turn) {
           return turn.is_object() && turn.contains("role");
         });
}

inline std::vector<Turn> read_dialogue(const Json& turns) {
  std::vector<Turn> dialogue;
  for (const Json& turn : turns)
    dialogue.push_back({text_field(turn, {"role"}), text_field(turn, {"utterance", "content"})});
  return dialogue;
}

}  // namespace detail
}  // namespace legere
