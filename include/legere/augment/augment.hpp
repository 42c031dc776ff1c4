// Cloze questions from news (Wang et al. 2021, section 3.4). The title is the question, its best word by
// TF-IDF is the answer, and words of the same part of speech from other articles are the distractors.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "legere/augment/news.hpp"
#include "legere/augment/tagger.hpp"
#include "legere/augment/word_counts.hpp"
#include "legere/augment/words.hpp"
#include "legere/core/error.hpp"
#include "legere/core/progress.hpp"
#include "legere/core/random.hpp"
#include "legere/data/examples.hpp"

namespace legere {

struct AugmentOptions {
  std::size_t options = 5;  ///< In a question, the answer included.
  std::uint64_t seed = 0;
  ProgressCallback on_progress{};
};

/// Every article is in one of the three.
struct Augmented {
  std::vector<ClozeExample> examples{};
  std::size_t without_answer = 0;       ///< The title has no word to blank out.
  std::size_t without_distractors = 0;  ///< The other articles have too few words like the answer.
};

namespace augmenting {

/// A word that can be an option.
struct ContentWord {
  std::string_view written{};
  std::string usual{};  ///< See `WordCounts::usual_form`.
  PartOfSpeech tag{};
  std::size_t position = 0;  ///< Among all the words of its text.
};

/// The nouns, names, verbs, adjectives and adverbs among `words`.
inline std::vector<ContentWord> content_words(const std::vector<std::string_view>& words,
                                              const WordCounts& counts, const Tagger& tagger) {
  std::vector<std::string> usual;
  usual.reserve(words.size());
  for (const std::string_view word : words) usual.push_back(counts.usual_form(word));
  const std::vector<PartOfSpeech> tags = tagger.tag(usual);
  std::vector<ContentWord> found;
  for (std::size_t at = 0; at < words.size(); ++at) {
    if (tags[at] <= PartOfSpeech::adv && is_plain_word(words[at]))
      found.push_back({words[at], usual[at], tags[at], at});
  }
  return found;
}

/// `frequencies` has one count for each word of the title. Of equal scores the first wins.
inline std::optional<ContentWord> best_word(std::string_view title,
                                            const std::vector<std::size_t>& frequencies,
                                            const WordCounts& counts, const Tagger& tagger) {
  const std::vector<std::string_view> words = split_words(title);
  if (words.size() < 2 || title.contains(placeholder)) return std::nullopt;
  std::unordered_map<std::string, std::size_t> in_title;
  for (const std::string_view word : words) ++in_title[lower_case(word)];
  std::optional<ContentWord> best;
  double best_score = -1;
  for (ContentWord& word : content_words(words, counts, tagger)) {
    const double score = static_cast<double>(frequencies[word.position]) * counts.idf(word.written);
    // A word that stands twice in the title would show its own answer.
    if (score <= best_score || in_title[lower_case(word.written)] > 1) continue;
    best_score = score;
    best = std::move(word);
  }
  return best;
}

/// Words to draw distractors from, grouped by part of speech and capitals.
class WordPool {
 public:
  void add(const ContentWord& word, std::size_t article) {
    Group& group = groups_[kind_of(word)];
    const auto [source, is_new] = group.only_source.try_emplace(word.usual, article);
    if (is_new) group.words.push_back(word.usual);
    if (source->second != article) source->second = several;
  }

  /// Fills `options` towards `count` with words like `answer` from other articles than `article`.
  /// `taken` holds, in small letters, the words that must not be drawn, and grows with `options`.
  void draw(const ContentWord& answer, std::size_t article, RandomKey key, std::size_t count,
            std::unordered_set<std::string>& taken, std::vector<std::string>& options) const {
    const auto found = groups_.find(kind_of(answer));
    if (found == groups_.end()) return;
    const Group& group = found->second;
    // A Fisher-Yates shuffle that stores only the places it has changed, so a draw costs no pass over the
    // group.
    std::unordered_map<std::size_t, std::size_t> moved;
    const auto at = [&](std::size_t place) -> std::size_t& {
      return moved.try_emplace(place, place).first->second;
    };
    for (std::size_t left = group.words.size(); left > 0 && options.size() < count; --left) {
      std::swap(at(key[left].bits % left), at(left - 1));
      std::string word = group.words[at(left - 1)];
      if (group.only_source.at(word) == article) continue;
      if (answer.written != answer.usual) {
        word = with_capitals(word, capitals_of(answer.written) == Capitals::all ? word.size() : 1);
      }
      if (taken.insert(lower_case(word)).second) options.push_back(std::move(word));
    }
  }

 private:
  using Kind = std::pair<PartOfSpeech, Capitals>;
  static constexpr std::size_t several = SIZE_MAX;

  struct Group {
    std::vector<std::string> words;
    std::unordered_map<std::string, std::size_t> only_source;
  };

  static Kind kind_of(const ContentWord& word) { return {word.tag, capitals_of(word.usual)}; }

  std::map<Kind, Group> groups_;
};

/// For when the answers are too few, as in a small collection. Its size is bounded, and so is its cost.
inline WordPool reserve_pool(std::span<const Article> articles, const WordCounts& counts,
                             const Tagger& tagger) {
  constexpr std::size_t most_articles = 100;
  constexpr std::size_t most_words = 500;
  WordPool pool;
  for (std::size_t i = 0; i < std::min(articles.size(), most_articles); ++i) {
    for (const std::string_view text : {std::string_view(articles[i].title), articles[i].text.view()}) {
      for (const ContentWord& word : content_words(split_words(text, most_words), counts, tagger))
        pool.add(word, i);
    }
  }
  return pool;
}

}  // namespace augmenting

/// At most one question for each article, in their order. The seed decides only distractors and labels.
inline Augmented augment(std::span<const Article> articles, const Tagger& tagger = {},
                         const AugmentOptions& options = {}) {
  using namespace augmenting;
  require(options.options >= 2, "a question needs at least 2 options, not ", options.options);
  WordCounts counts;
  std::vector<std::vector<std::size_t>> frequencies;
  for (const Article& article : articles) {
    frequencies.push_back(
        detail::reading_at("article " + article.id, [&] { return counts.add(article.title, article.text); }));
    if (options.on_progress) options.on_progress({"counting words", frequencies.size(), articles.size()});
  }

  // Distractors are other articles' answers, so that a word's rarity does not mark it as the right one.
  std::vector<std::optional<ContentWord>> answers;
  WordPool answer_pool;
  for (std::size_t i = 0; i < articles.size(); ++i) {
    answers.push_back(best_word(articles[i].title, frequencies[i], counts, tagger));
    if (answers[i]) answer_pool.add(*answers[i], i);
  }
  const WordPool reserve = reserve_pool(articles, counts, tagger);

  Augmented result;
  for (std::size_t i = 0; i < articles.size(); ++i) {
    if (!answers[i]) {
      ++result.without_answer;
      continue;
    }
    const ContentWord& answer = *answers[i];
    const RandomKey key = RandomKey{options.seed}[i];
    std::unordered_set<std::string> taken;
    for (const std::string_view word : split_words(articles[i].title)) taken.insert(lower_case(word));
    std::vector<std::string> words{std::string(answer.written)};
    answer_pool.draw(answer, i, key[0], options.options, taken, words);
    reserve.draw(answer, i, key[1], options.options, taken, words);
    if (words.size() < options.options) {
      ++result.without_distractors;
      continue;
    }
    ClozeExample example{articles[i].id, articles[i].title, articles[i].text};
    const auto offset = static_cast<std::size_t>(answer.written.data() - articles[i].title.data());
    example.question.replace(offset, answer.written.size(), placeholder);
    for (const std::size_t from : permutation(words.size(), key[2])) {
      if (from == 0) example.label = example.options.size();
      example.options.push_back(std::move(words[from]));
    }
    result.examples.push_back(std::move(example));
  }
  return result;
}

}  // namespace legere
