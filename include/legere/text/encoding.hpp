// What a tokenizer hands out: ids with their places in the text, and the control ids around a pair.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "legere/core/error.hpp"
#include "legere/core/utf8.hpp"

namespace legere {

/// One text's tokens, without those of the template.
struct Encoding {
  std::vector<std::int32_t> ids{};
  std::vector<TextRange> offsets{};  ///< Bytes of the untouched text; never part of a code point.
};

/// A pair of texts is read as: prefix A middle B suffix.
struct PairTemplate {
  std::vector<std::int32_t> prefix{};
  std::vector<std::int32_t> middle{};
  std::vector<std::int32_t> suffix{};
  std::int32_t second_type = 0;  ///< The token type of B and the suffix. All before them has type 0.

  friend bool operator==(const PairTemplate&, const PairTemplate&) = default;
};

/// Byte ranges, in any order, as code point ranges. Takes time linear in the text plus the ranges.
inline std::vector<TextRange> to_code_points(std::string_view text, std::span<const TextRange> byte_ranges) {
  constexpr std::size_t block = 16;
  std::vector<std::size_t> before_block(text.size() / block + 1);
  for (std::size_t i = 1; i < before_block.size(); ++i) {
    before_block[i] = before_block[i - 1] + count_code_points(text.substr((i - 1) * block, block));
  }
  const auto convert = [&](std::size_t byte) {
    require(byte <= text.size(), "byte ", byte, " is past the end of a text of ", text.size(), " bytes");
    return before_block[byte / block] + count_code_points(text.substr(byte - byte % block, byte % block));
  };
  std::vector<TextRange> ranges;
  ranges.reserve(byte_ranges.size());
  for (const TextRange& range : byte_ranges) ranges.push_back({convert(range.begin), convert(range.end)});
  return ranges;
}

/// The reverse. The ranges must lie in the text.
inline std::vector<TextRange> to_bytes(std::string_view text, std::span<const TextRange> code_point_ranges) {
  std::vector<std::size_t> starts;
  for (std::size_t at = 0; at <= text.size(); ++at) {
    if (at == text.size() || starts_code_point(text[at])) starts.push_back(at);
  }
  std::vector<TextRange> ranges;
  ranges.reserve(code_point_ranges.size());
  for (const auto [begin, end] : code_point_ranges) ranges.push_back({starts.at(begin), starts.at(end)});
  return ranges;
}

namespace tokenizing {

inline void append_token(Encoding& encoding, std::int32_t id, TextRange range) {
  encoding.ids.push_back(id);
  encoding.offsets.push_back(range);
}

}  // namespace tokenizing
}  // namespace legere
