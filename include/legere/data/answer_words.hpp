// The words by which SQuAD's scorers compare answers (Rajpurkar et al. 2016): lower-cased, without ASCII
// punctuation and without English articles. Case, word and space mean what they do in Python 3.
#pragma once

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <iterator>
#include <string>
#include <string_view>
#include <vector>

#include "legere/core/utf8.hpp"
#include "legere/data/strings.hpp"

namespace legere::detail::squad {

inline bool in_categories(char32_t c, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(c));
  return first <= category && category <= last;
}

inline bool is_alphanumeric(char32_t c) {
  return in_categories(c, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO) ||
         in_categories(c, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

/// Whether the first character that has a say in casing is a cased letter.
template <class Iterator>
bool leads_to_cased(Iterator first, const Iterator& last) {
  first = std::find_if_not(first, last, [](char32_t c) {
    return std::u32string_view(U"'.:\u00B7\u0387\u2018\u2019\u2024\u2027").contains(c) ||
           std::ranges::any_of(std::array{UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME, UTF8PROC_CATEGORY_CF,
                                          UTF8PROC_CATEGORY_LM, UTF8PROC_CATEGORY_SK},
                               [&](auto category) { return in_categories(c, category, category); });
  });
  return first != last && in_categories(*first, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT);
}

/// Unicode's full lower case, which differs from the one-to-one mapping at dotted I and at final sigma.
inline std::u32string lower_case(std::string_view text) {
  std::u32string source;
  for (std::size_t at = 0; at < text.size(); at += code_point_at(text, at).size) {
    source += code_point_at(text, at).value;
  }
  std::u32string lower;
  for (auto c = source.begin(); c != source.end(); ++c) {
    if (*c == U'\u0130') {
      lower += U"i\u0307";
    } else if (*c == U'\u03A3' && leads_to_cased(std::reverse_iterator(c), source.rend()) &&
               !leads_to_cased(c + 1, source.end())) {
      lower += U'\u03C2';
    } else {
      lower += static_cast<char32_t>(utf8proc_tolower(static_cast<utf8proc_int32_t>(*c)));
    }
  }
  return lower;
}

inline std::vector<std::string> answer_words(std::string_view answer) {
  std::u32string text = lower_case(answer);
  std::erase_if(text, [](char32_t c) { return c > U' ' && c < 0x7F && !is_alphanumeric(c); });

  std::string kept;
  for (auto begin = text.begin(); begin != text.end();) {
    const auto end = std::max(begin + 1, std::find_if_not(begin, text.end(), is_alphanumeric));
    std::u32string_view run(begin, end);
    if (run == U"a" || run == U"an" || run == U"the") run = U" ";
    for (const char32_t c : run) {
      std::array<utf8proc_uint8_t, 4> bytes{};
      const auto size = utf8proc_encode_char(static_cast<utf8proc_int32_t>(c), bytes.data());
      kept.append(bytes.begin(), bytes.begin() + size);
    }
    begin = end;
  }
  std::vector<std::string> words;
  append_words(words, kept);
  return words;
}

}  // namespace legere::detail::squad
