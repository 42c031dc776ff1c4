// Cutting text into lines and words, and reading and changing their capitals.
#pragma once

#include <utf8proc.h>

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "legere/core/utf8.hpp"
#include "legere/text/unicode.hpp"

namespace legere::augmenting {

/// With "\n" for every kind of line end.
inline std::string with_plain_line_ends(std::string_view text) {
  std::string plain;
  plain.reserve(text.size());
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text.substr(at, 2) != "\r\n") plain += text[at] == '\r' ? '\n' : text[at];
  }
  return plain;
}

inline bool is_letter_or_mark(char32_t c) { return tokenizing::is_letter(c) || tokenizing::is_mark(c); }
inline bool is_in_word(char32_t c) { return is_letter_or_mark(c) || tokenizing::is_number(c); }

/// Words and single marks of punctuation, as views of `text`. "e-mail" and "can't" are one word; "BA's" is
/// two.
inline std::vector<std::string_view> split_words(std::string_view text,
                                                 std::size_t limit = std::string_view::npos) {
  const auto end_of_joined_part = [&](std::size_t at) {
    const auto [c, size] = code_point_at(text, at);
    if (c != '-' && c != '\'' && c != U'\u2019') return at;
    const std::size_t end = tokenizing::end_of_run(text, at + size, is_in_word);
    return end == at + size ? at : end;
  };
  const auto is_possessive = [](std::string_view part) {
    return part == "'s" || part == "'S" || part == "\u2019s" || part == "\u2019S";
  };
  std::vector<std::string_view> words;
  std::size_t at = 0;
  while (words.size() < limit && (at = tokenizing::end_of_run(text, at, is_white_space)) < text.size()) {
    std::size_t end = tokenizing::end_of_run(text, at, is_in_word);
    if (end == at) {
      end = end_of_joined_part(at);
      if (!is_possessive(text.substr(at, end - at))) end = at + code_point_at(text, at).size;
    } else {
      while (end < text.size()) {
        const std::size_t next = end_of_joined_part(end);
        if (next == end || is_possessive(text.substr(end, next - end))) break;
        end = next;
      }
    }
    words.push_back(text.substr(at, end - at));
    at = end;
  }
  return words;
}

/// Two or more letters, and nothing else.
inline bool is_plain_word(std::string_view word) {
  return count_code_points(word) > 1 && tokenizing::end_of_run(word, 0, is_letter_or_mark) == word.size();
}

/// `word` with its first `count` characters in capitals, and the others small.
inline std::string with_capitals(std::string_view word, std::size_t count) {
  std::string result;
  for (std::size_t at = 0, index = 0; at < word.size(); ++index) {
    const auto [c, size] = code_point_at(word, at);
    if (c < tokenizing::ascii_end && index >= count) {
      result += static_cast<char>(c >= 'A' && c <= 'Z' ? c | 0x20U : c);
    } else {
      const auto change = index < count ? utf8proc_toupper : utf8proc_tolower;
      tokenizing::append_utf8(result, static_cast<char32_t>(change(static_cast<utf8proc_int32_t>(c))));
    }
    at += size;
  }
  return result;
}

inline std::string lower_case(std::string_view word) { return with_capitals(word, 0); }

enum class Capitals {
  none,            ///< profit
  first,           ///< Yukos
  all,             ///< BBC
  first_and_more,  ///< McIlroy
  inner,           ///< iPod
};

inline Capitals capitals_of(std::string_view word) {
  const std::string lower = lower_case(word);
  if (word == lower) return Capitals::none;
  if (word == with_capitals(word, 1)) return Capitals::first;
  if (word == with_capitals(word, word.size())) return Capitals::all;
  return code_point_at(word, 0).value == code_point_at(lower, 0).value ? Capitals::inner
                                                                       : Capitals::first_and_more;
}

}  // namespace legere::augmenting
