// Positions and words as Python counts them, since Python made the data sets and their scorers.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "legere/core/quoting.hpp"
#include "legere/core/utf8.hpp"

namespace legere::detail {

/// The byte that lies `count` units into `text`, where the byte at `at` is worth `units(at)`.
/// npos if the text is shorter.
template <class Units>
std::size_t byte_after(std::string_view text, std::size_t count, const Units& units) {
  std::size_t at = 0;
  std::size_t passed = 0;
  for (; at < text.size() && (passed < count || !starts_code_point(text[at])); ++at) passed += units(at);
  return passed == count ? at : std::string_view::npos;
}

inline std::size_t byte_after_code_points(std::string_view text, std::size_t count) {
  return byte_after(text, count, [&](std::size_t at) { return starts_code_point(text[at]) ? 1U : 0U; });
}

/// Adds the words of `text`, as `str.split()` finds them, until `words` holds `limit`.
inline void append_words(std::vector<std::string>& words, std::string_view text,
                         std::size_t limit = std::string_view::npos) {
  bool in_word = false;
  for (std::size_t at = 0; at < text.size();) {
    const auto [c, size] = code_point_at(text, at);
    const bool separates = is_white_space(c) || (c >= 0x1C && c <= 0x1F);
    if (!separates) {
      if (!in_word && words.size() >= limit) return;
      if (!in_word) words.emplace_back();
      words.back() += text.substr(at, size);
    }
    in_word = !separates;
    at += size;
  }
}

/// Runs `work`, putting the example's id, if it has one, in front of any error.
template <class Work>
decltype(auto) naming_example(std::string_view id, const Work& work) {
  return id.empty() ? work() : reading_at(Named{"example", id}, work);
}

}  // namespace legere::detail
