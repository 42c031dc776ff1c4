// A part-of-speech tagger: an averaged perceptron that tags from left to right.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "legere/augment/conllu.hpp"
#include "legere/augment/english.hpp"
#include "legere/augment/words.hpp"
#include "legere/core/error.hpp"
#include "legere/core/random.hpp"

namespace legere {

class Tagger {
 public:
  /// Tags by fixed rules for English.
  Tagger() = default;

  /// Learns from `sentences`. The same sentences always give the same tagger.
  explicit Tagger(std::span<const TaggedSentence> sentences) : trained_(true) {
    require(!sentences.empty(), "a tagger needs at least one sentence to learn from");
    // The mean of the weights over all T steps is w - sum(t * update at step t) / T.
    Weights timed;
    double step = 0;
    for (std::uint64_t epoch = 0; epoch < epochs; ++epoch) {
      for (const std::size_t index : permutation(sentences.size(), RandomKey{}[epoch])) {
        const TaggedSentence& sentence = sentences[index];
        require(sentence.words.size() == sentence.tags.size(), "sentence ", index, " has ",
                sentence.words.size(), " words but ", sentence.tags.size(), " tags");
        decode(sentence.words, [&](std::size_t at, const Features& features, std::size_t guess) {
          ++step;
          const auto gold = static_cast<std::size_t>(sentence.tags[at]);
          if (guess == gold) return;
          for (const std::uint64_t feature : features) {
            weights_[feature][gold] += 1;
            weights_[feature][guess] -= 1;
            timed[feature][gold] += step;
            timed[feature][guess] -= step;
          }
        });
      }
    }
    for (auto& [feature, scores] : weights_) {
      for (std::size_t tag = 0; tag < scores.size(); ++tag) scores[tag] -= timed[feature][tag] / step;
    }
  }

  std::vector<PartOfSpeech> tag(std::span<const std::string> words) const {
    if (!trained_) return augmenting::english_tags(words);
    return decode(words, [](std::size_t, const Features&, std::size_t) {});
  }

 private:
  using Scores = std::array<double, part_of_speech_names.size()>;
  using Weights = std::unordered_map<std::uint64_t, Scores>;
  using Features = std::vector<std::uint64_t>;
  static constexpr std::uint64_t epochs = 8;

  /// What the features need of a word. The default stands for the places beyond a sentence's ends.
  struct Form {
    std::uint64_t word = 0;
    std::array<std::uint64_t, 4> endings{};   ///< The last 1 to 4 bytes.
    std::array<std::uint64_t, 2> openings{};  ///< The first 1 and 3.
    std::uint64_t capitals = 0;
    std::uint64_t by_rule =
        0;  ///< Makes up for a small treebank in English; elsewhere it earns little weight.
  };

  static std::uint64_t hash(std::string_view text) {
    RandomKey key;
    for (const char byte : text) key = key[static_cast<unsigned char>(byte)];
    return key.bits;
  }

  static Form form_of(std::string_view word, PartOfSpeech by_rule) {
    const std::string lower = augmenting::lower_case(word);
    const auto last = [&](std::size_t size) {
      return hash(lower.substr(lower.size() - std::min(size, lower.size())));
    };
    return {hash(lower),
            {last(1), last(2), last(3), last(4)},
            {hash(lower.substr(0, 1)), hash(lower.substr(0, 3))},
            1 + static_cast<std::uint64_t>(augmenting::capitals_of(word)),
            1 + static_cast<std::uint64_t>(by_rule)};
  }

  /// `f` is the word's place in a padded list, and `tag1` and `tag2` are the guesses one and two words back.
  static Features features_of(const Form* f, std::uint64_t tag1, std::uint64_t tag2) {
    const auto both = [](std::uint64_t a, std::uint64_t b) { return RandomKey{a}[b].bits; };
    Features features{0,
                      f->word,
                      f->endings[0],
                      f->endings[1],
                      f->endings[2],
                      f->endings[3],
                      f->openings[0],
                      f->openings[1],
                      f->by_rule,
                      both(f->capitals, f[-1].capitals),
                      both(f->capitals, f[1].capitals),
                      tag1,
                      both(tag1, tag2),
                      both(tag1, f->word),
                      both(tag1, f->endings[1]),
                      f[-1].word,
                      f[-1].endings[2],
                      f[-2].word,
                      f[1].word,
                      f[1].endings[2],
                      f[1].by_rule,
                      both(f->word, f[1].by_rule),
                      f[2].word};
    for (std::size_t kind = 0; kind < features.size(); ++kind) features[kind] = both(kind, features[kind]);
    return features;
  }

  /// Calls `after_guess(position, features, guess)` before it moves on, which is where training corrects.
  template <class AfterGuess>
  std::vector<PartOfSpeech> decode(std::span<const std::string> words, const AfterGuess& after_guess) const {
    constexpr std::size_t padding = 2;
    std::vector<PartOfSpeech> tags = augmenting::english_tags(words);
    std::vector<Form> forms(words.size() + 2 * padding);
    for (std::size_t at = 0; at < words.size(); ++at) forms[at + padding] = form_of(words[at], tags[at]);
    std::uint64_t tag1 = part_of_speech_names.size();
    std::uint64_t tag2 = tag1;
    for (std::size_t at = 0; at < words.size(); ++at) {
      const Features features = features_of(&forms[at + padding], tag1, tag2);
      Scores scores{};
      for (const std::uint64_t feature : features) {
        const auto found = weights_.find(feature);
        if (found == weights_.end()) continue;
        for (std::size_t tag = 0; tag < scores.size(); ++tag) scores[tag] += found->second[tag];
      }
      const auto guess = static_cast<std::size_t>(std::ranges::max_element(scores) - scores.begin());
      after_guess(at, features, guess);
      tags[at] = static_cast<PartOfSpeech>(guess);
      tag2 = tag1;
      tag1 = guess;
    }
    return tags;
  }

  Weights weights_;
  bool trained_ = false;
};

}  // namespace legere
