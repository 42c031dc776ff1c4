// Checking a gold answer against its passage, so that training never learns from a shifted offset.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "legere/core/error.hpp"
#include "legere/core/utf8.hpp"
#include "legere/data/examples.hpp"
#include "legere/data/strings.hpp"

namespace legere {

/// What an annotation tool counts. The last two are code points, counted before the line ends were converted.
enum class OffsetUnit : std::uint8_t { code_points, utf16, bytes, crlf_as_one, newline_as_two };
inline constexpr std::array offset_unit_names{"code-points", "utf-16", "bytes", "crlf-as-one",
                                              "newline-as-two"};

namespace detail {

/// Unlike string_view::find, memmem takes linear time on repetitive text.
inline std::size_t find_answer(std::string_view text, std::string_view answer, std::size_t from = 0) {
  const void* found = memmem(text.data() + from, text.size() - from, answer.data(), answer.size());
  if (found == nullptr) return std::string_view::npos;
  return static_cast<std::size_t>(static_cast<const char*>(found) - text.data());
}

inline bool stands_at(std::string_view text, std::size_t byte, std::string_view answer) {
  return byte <= text.size() && text.substr(byte).starts_with(answer);
}

/// npos if the offset is past the end, or inside a character.
inline std::size_t byte_at(std::string_view text, std::size_t offset, OffsetUnit unit) {
  return byte_after(text, offset, [&](std::size_t at) {
    if (unit == OffsetUnit::bytes) return 1U;
    if (unit == OffsetUnit::utf16 && static_cast<unsigned char>(text[at]) >= 0xF0) return 2U;
    if (unit == OffsetUnit::crlf_as_one && stands_at(text, at, "\r\n")) return 0U;
    if (unit == OffsetUnit::newline_as_two && text[at] == '\n') return 2U;
    return starts_code_point(text[at]) ? 1U : 0U;
  });
}

/// An answer without a start fits in any unit.
inline bool fits(std::string_view text, const GoldAnswer& answer, OffsetUnit unit = OffsetUnit::code_points) {
  return !answer.start || stands_at(text, byte_at(text, *answer.start, unit), answer.text);
}

template <class Fits>
std::optional<OffsetUnit> first_unit(const Fits& fits_in) {
  for (std::size_t unit = 0; unit < offset_unit_names.size(); ++unit) {
    if (fits_in(static_cast<OffsetUnit>(unit))) return static_cast<OffsetUnit>(unit);
  }
  return std::nullopt;
}

inline std::string explain_offset(std::string_view text, const GoldAnswer& answer) {
  constexpr std::array counted{"code points", "UTF-16 units, not code points", "bytes, not code points",
                               "each CRLF as one character", "each line break as a CRLF"};
  if (const auto unit = first_unit([&](OffsetUnit tried) { return fits(text, answer, tried); }))
    return concat("the offset seems to count ", counted[static_cast<std::size_t>(*unit)]);
  const std::size_t first = find_answer(text, answer.text);
  if (first == std::string_view::npos) return "the answer is not in the passage";
  return concat("the answer first occurs at ", count_code_points(text.substr(0, first)));
}

inline void require_fit(std::string_view text, const GoldAnswer& answer) {
  if (fits(text, answer)) return;
  std::string found = "the end of the passage";
  if (const std::size_t begin = byte_after_code_points(text, *answer.start); begin < text.size()) {
    const std::string_view rest = text.substr(begin);
    found = concat(in_quotes(rest.substr(0, byte_after_code_points(rest, count_code_points(answer.text)))));
  }
  fail("expected ", in_quotes(answer.text), " at ", *answer.start, " but found ", found, "; ",
       explain_offset(text, answer));
}

/// Of a text that is not empty.
inline std::optional<std::size_t> only_occurrence(std::string_view text, std::string_view answer) {
  const std::size_t first = find_answer(text, answer);
  if (first == std::string_view::npos || find_answer(text, answer, first + 1) != std::string_view::npos)
    return {};
  return first;
}

/// Moves each start to the byte that `place(passage, answer)` gives, if any. Returns how many changed.
template <class Place>
std::size_t move_starts(std::span<SpanExample> examples, const Place& place) {
  std::size_t moved = 0;
  for (SpanExample& example : examples) {
    if (!example.answers) continue;
    for (GoldAnswer& answer : *example.answers) {
      const std::size_t byte = answer.start ? place(example.context.view(), answer) : std::string_view::npos;
      if (byte == std::string_view::npos) continue;
      const std::size_t start = count_code_points(example.context.substr(0, byte));
      moved += std::exchange(answer.start, start) != start ? 1 : 0;
    }
  }
  return moved;
}

}  // namespace detail

/// The bytes of the passage that the first gold answer covers. Without a start it must occur exactly once,
/// and every answer that has one must stand there. Throws otherwise, and if there is no answer.
inline TextRange locate_answer(const SpanExample& example) {
  if (!example.answers || example.answers->empty())
    fail("example ", detail::in_quotes(example.id), " has no answer");
  return detail::naming_example(example.id, [&]() -> TextRange {
    const std::string_view text = example.context;
    const auto& [answer, start] = example.answers->front();
    require(!trim(answer).empty(),
            "the answer is blank; an unanswerable question has an empty list of answers");
    for (const GoldAnswer& each : *example.answers) detail::require_fit(text, each);
    const auto begin =
        start ? detail::byte_after_code_points(text, *start) : detail::only_occurrence(text, answer);
    if (begin) return {*begin, *begin + answer.size()};
    fail(detail::in_quotes(answer), detail::find_answer(text, answer) == std::string_view::npos
                                        ? " is not in the passage"
                                        : " is in the passage more than once; give its answer_start");
  });
}

/// The first unit in which every start fits its answer.
inline std::optional<OffsetUnit> fitting_offset_unit(std::span<const SpanExample> examples) {
  return detail::first_unit([&](OffsetUnit unit) {
    return std::ranges::all_of(examples, [&](const SpanExample& example) {
      return !example.answers || std::ranges::all_of(*example.answers, [&](const GoldAnswer& answer) {
        return detail::fits(example.context, answer, unit);
      });
    });
  });
}

/// Turns starts that count in `unit` into code points.
inline void convert_offsets(std::span<SpanExample> examples, OffsetUnit unit) {
  if (unit == OffsetUnit::code_points) return;
  detail::move_starts(examples, [&](std::string_view text, const GoldAnswer& answer) {
    return detail::byte_at(text, *answer.start, unit);
  });
}

/// Moves each start that does not fit to its answer, if that occurs exactly once. Returns how many it moved.
inline std::size_t repair_offsets(std::span<SpanExample> examples) {
  return detail::move_starts(examples, [](std::string_view text, const GoldAnswer& answer) {
    if (answer.text.empty() || detail::fits(text, answer)) return std::string_view::npos;
    return detail::only_occurrence(text, answer.text).value_or(std::string_view::npos);
  });
}

}  // namespace legere
