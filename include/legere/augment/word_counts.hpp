// What a collection of articles says about its words: their TF-IDF, and whether their capitals are their own.
//
//   tf-idf(word, article) = count in its title and text * ln(articles / articles that hold the word)
#pragma once

#include <cmath>
#include <cstddef>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "legere/augment/words.hpp"

namespace legere::augmenting {

class WordCounts {
 public:
  /// Counts an article. Returns how often it holds each of `split_words(title)`, in any case.
  std::vector<std::size_t> add(std::string_view title, std::string_view text) {
    ++articles_;
    bool opens_sentence = true;
    for (const std::string_view word : split_words(text)) {
      const std::string lower = lower_case(word);
      Entry& entry = count(lower);
      if (word == lower) {
        ++entry.small;
      } else if (!opens_sentence) {
        ++entry.capitalised;
      }
      opens_sentence = word == "." || word == "!" || word == "?" || word == "\"" || word == "\u201C";
    }
    std::vector<const Entry*> entries;
    for (const std::string_view word : split_words(title)) entries.push_back(&count(lower_case(word)));
    std::vector<std::size_t> counts;
    counts.reserve(entries.size());
    for (const Entry* entry : entries) counts.push_back(entry->in_last_article);
    return counts;
  }

  double idf(std::string_view word) const {
    return std::log(static_cast<double>(articles_) /
                    static_cast<double>(entries_.at(lower_case(word)).articles));
  }

  /// `word` without capitals that it owes to its place, at the start of a sentence or in a headline.
  std::string usual_form(std::string_view word) const {
    const Capitals capitals = capitals_of(word);
    const std::string lower = lower_case(word);
    const Entry& entry = entries_.at(lower);
    const bool borrowed =
        (capitals == Capitals::first || capitals == Capitals::all) && entry.small > entry.capitalised;
    return borrowed ? lower : std::string(word);
  }

 private:
  struct Entry {
    std::size_t articles = 0;
    std::size_t last_article = 0;
    std::size_t in_last_article = 0;
    std::size_t small = 0;
    std::size_t capitalised = 0;
  };

  Entry& count(const std::string& lower) {
    Entry& entry = entries_[lower];
    if (entry.last_article != articles_) {
      ++entry.articles;
      entry.last_article = articles_;
      entry.in_last_article = 0;
    }
    ++entry.in_last_article;
    return entry;
  }

  std::unordered_map<std::string, Entry> entries_;
  std::size_t articles_ = 0;
};

}  // namespace legere::augmenting
