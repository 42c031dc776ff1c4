// Cutting a text into sentences, by its punctuation and line breaks. In doubt it cuts: an answer may cover
// several sentences, but never part of one.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>
#include <vector>

#include "legere/core/utf8.hpp"
#include "legere/text/unicode.hpp"

namespace legere {
namespace tokenizing {

/// Of scripts without spaces, where the next sentence follows at once.
inline bool is_wide_stop(char32_t c) { return c == U'。' || c == U'！' || c == U'？'; }

inline bool is_stop(char32_t c) { return is_wide_stop(c) || std::u32string_view(U".!?…؟۔।").contains(c); }

inline bool closes_sentence(char32_t c) {
  return is_stop(c) || c == '"' || c == '\'' || has_category(c, UTF8PROC_CATEGORY_PE) ||
         has_category(c, UTF8PROC_CATEGORY_PF);
}

/// Whether the full stop at byte `at` ends an initial or a title.
inline bool abbreviates(std::string_view text, std::size_t at) {
  constexpr std::array<std::string_view, 8> titles{"Mr", "Mrs", "Ms", "Dr", "Prof", "St", "Gen", "vs"};
  const std::size_t begin = start_of_run(text, 0, at, is_letter);
  const std::string_view word = text.substr(begin, at - begin);
  return text[at] == '.' &&
         ((word.size() == 1 && word[0] >= 'A' && word[0] <= 'Z') || std::ranges::contains(titles, word));
}

}  // namespace tokenizing

/// In bytes, without the white space between them.
inline std::vector<TextRange> split_sentences(std::string_view text) {
  using namespace tokenizing;
  std::vector<TextRange> sentences;
  std::size_t begin = 0;
  const auto cut = [&](std::size_t end) {
    if (const TextRange sentence = trim(text, {begin, end}); sentence.size() > 0)
      sentences.push_back(sentence);
    begin = end;
  };
  for (std::size_t at = 0; at < text.size();) {
    const auto [c, size] = code_point_at(text, at);
    if (!is_stop(c) && c != '\n') {
      at += size;
      continue;
    }
    const std::size_t end = end_of_run(text, at, closes_sentence);
    const std::size_t next = end_of_run(text, end, is_white_space);
    const bool goes_on =
        next < text.size() && has_category(code_point_at(text, next).value, UTF8PROC_CATEGORY_LL);
    const bool blank_line = std::ranges::count(text.substr(end, next - end), '\n') > 1;
    if (is_wide_stop(c) || blank_line || (next > end && !goes_on && !abbreviates(text, at))) cut(end);
    at = next;
  }
  cut(text.size());
  return sentences;
}

}  // namespace legere
