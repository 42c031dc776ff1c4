// Numbers as text, and users' text made to stay text: on a terminal, in a page and in a spreadsheet.
#pragma once

#include <iomanip>
#include <string>
#include <string_view>

#include "legere/core/error.hpp"
#include "legere/core/utf8.hpp"

namespace legere::markup {

inline std::string decimals(double value, int places) {
  return concat(std::fixed, std::setprecision(places), value);
}

/// Control characters become spaces, so that a text stays on its line and cannot steer a terminal.
inline std::string one_line(std::string_view text) {
  std::string line;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const auto byte = static_cast<unsigned char>(text[at]);
    // U+0080 to U+009F are controls too.
    const bool two_byte_control =
        byte == 0xC2 && at + 1 < text.size() && static_cast<unsigned char>(text[at + 1]) < 0xA0;
    line += byte < 0x20 || byte == 0x7F || two_byte_control ? ' ' : text[at];
    if (two_byte_control) ++at;
  }
  return line;
}

/// For an element's content or a quoted attribute, in HTML or SVG.
inline std::string in_html(std::string_view text) {
  std::string escaped;
  for (const char c : one_line(text)) {
    const bool special = std::string_view("&<>\"'").contains(c);
    special ? escaped += concat("&#", static_cast<int>(c), ";") : escaped += c;
  }
  return escaped;
}

/// A spreadsheet would run a cell that starts as a formula does, so that gets an apostrophe.
inline std::string in_csv(std::string_view text) {
  const std::string line = one_line(text);
  std::string cell = trim(line).find_first_of("=+-@") == 0 ? "\"'" : "\"";
  for (const char c : line) cell.append(c == '"' ? 2 : 1, c);
  return cell + '"';
}

}  // namespace legere::markup
