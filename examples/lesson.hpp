// What the lessons share: a toy world that a tiny encoder learns in seconds, and a way to check their claims.
//
// A story is sentences of four tokens. Most say nothing ("the farmer waited ."), and a few betray a feeling
// ("the queen wept ."). As in ReCAM, the word to find ("grief") is abstract, and never stands in the story.
#pragma once

#include <array>
#include <filesystem>
#include <iostream>
#include <legere.hpp>
#include <string>
#include <vector>

namespace lesson {

using namespace legere;
using markup::decimals;

inline const std::vector<std::string> feelings{"joy", "fear", "anger", "grief"};
inline const std::vector<std::string> signs{"laughed", "danced", "trembled", "fled",  // Two for each feeling.
                                            "shouted", "raged",  "wept",     "mourned"};
inline const std::vector<std::string> people{"farmer", "sailor", "child", "crowd", "queen"};
inline const std::vector<std::string> deeds{"walked", "waited", "ate", "slept", "sat"};

/// In fp64 and on one thread, a lesson prints the same on every machine.
using Exact = Cpu<Fp64>;
inline constexpr Exact exact{.threads = 1};

/// `plan` has a letter for each sentence, in any order: x betrays the story's feeling, o another, and . none.
inline std::vector<ClozeExample> stories(std::size_t count, std::string_view plan, std::uint64_t seed) {
  std::vector<ClozeExample> all;
  for (std::size_t i = 0; i < count; ++i) {
    const RandomKey key = RandomKey{seed}[i];
    const std::size_t feeling = key[0].bits % 4;
    std::string text;
    for (const std::size_t sentence : permutation(plan.size(), key[1])) {
      const auto draw = [&](std::size_t what, std::size_t among) {
        return key[2][sentence][what].bits % among;
      };
      const std::size_t shown = plan[sentence] == 'x' ? feeling : (feeling + 1 + draw(0, 3)) % 4;
      text += concat(text.empty() ? "" : " ", "the ", people[draw(1, 5)], " ",
                     plan[sentence] == '.' ? deeds[draw(2, 5)] : signs[2 * shown + draw(3, 2)], ".");
    }
    all.push_back({std::to_string(i), "a tale of @placeholder", text, feelings, feeling});
  }
  return all;
}

/// The same stories as span questions, whose answer is the word that betrays the feeling.
inline std::vector<SpanExample> story_questions(std::size_t count, std::string_view plan,
                                                std::uint64_t seed) {
  std::vector<SpanExample> all;
  for (const ClozeExample& story : stories(count, plan, seed)) {
    const std::size_t first = 2 * *story.label;
    const std::string& sign = signs[story.context.view().contains(signs[first]) ? first : first + 1];
    all.push_back({story.id,
                   "what shows " + feelings[*story.label] + "?",
                   story.context,
                   {{{sign, story.context.view().find(sign)}}}});
  }
  return all;
}

/// A folder with an untrained ELECTRA of two layers that knows the toy world's words, and a few pieces.
class ToyCheckpoint {
 public:
  ToyCheckpoint() {
    std::filesystem::create_directory(folder_);
    std::string vocabulary =
        "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n.\n?\nthe\na\ntale\nof\nwhat\nshows\ncafe\n##s\n##ful\n";
    for (const auto* words : {&feelings, &signs, &people, &deeds}) {
      for (const std::string& word : *words) vocabulary += word + "\n";
    }
    write_file(folder_ / "vocab.txt", vocabulary);
    write_json(folder_ / "config.json", {{"model_type", "electra"},
                                         {"vocab_size", std::ranges::count(vocabulary, '\n')},
                                         {"num_hidden_layers", 2},
                                         {"hidden_size", 32},
                                         {"embedding_size", 32},
                                         {"num_attention_heads", 1},
                                         {"intermediate_size", 32},
                                         {"max_position_embeddings", 64},
                                         {"initializer_range", 0.2},
                                         {"hidden_dropout_prob", 0},
                                         {"attention_probs_dropout_prob", 0}});
    const nn::Model model(Electra<>::describe(Config(folder_ / "config.json")),
                          [](auto&, const auto&) { return nn::Chain(); });
    std::vector<TensorToWrite> tensors;
    add_parameters(tensors, model.table(), [&](nn::ParameterId id, Index first, std::span<float> out) {
      const nn::Parameter& parameter = model.table()[id];
      // Faint positions and token types let the words stand out, which shortens the first steps.
      const bool faint =
          parameter.role == nn::Role::table && parameter.names[0] != model.architecture().word_table();
      const double deviation = parameter.is_vector() ? 0 : faint ? 0.02 : 0.2;
      for (float& value : out)
        value = (parameter.role == nn::Role::gain ? 1 : 0) + deviation * RandomKey{id}[first++].normal();
    });
    write_safetensors(folder_ / "model.safetensors", tensors);
  }
  ToyCheckpoint(const ToyCheckpoint&) = delete;
  ToyCheckpoint& operator=(const ToyCheckpoint&) = delete;
  ~ToyCheckpoint() { std::filesystem::remove_all(folder_); }

  operator const std::filesystem::path&() const { return folder_; }

 private:
  std::filesystem::path folder_ = temporary_sibling(std::filesystem::temp_directory_path() / "legere-toy");
};

/// The dev scores of a run, from the score that it started with.
inline Chart::Line dev_curve(std::string name, const FitReport& report, double start) {
  Chart::Line line{std::move(name), {{0, start}}};
  for (const DevScore& score : report.dev_scores)
    line.points.push_back({static_cast<double>(score.step), score.score});
  return line;
}

inline void draw(const char* file, const Chart& chart) {
  write_file(file, chart.svg());
  std::cout << "Wrote " << file << ".\n";
}

/// Prints what the lesson has shown. If it has not, the program fails.
inline void conclude(bool shown, std::string_view claim) {
  std::cout << std::flush;
  require(shown, "the figures do not show this: ", claim);
  std::cout << "\nSo: " << claim << "\n";
}

}  // namespace lesson
