// Text from a user, a file or a server as it appears in a message: short, on one line, and valid UTF-8.
#pragma once

#include <ostream>
#include <string>
#include <string_view>

#include "legere/core/utf8.hpp"

namespace legere::detail {

inline std::string abridged(std::string_view text, std::size_t code_points = 100) {
  std::string line;
  for (; !text.empty() && code_points > 0; --code_points) {
    utf8proc_int32_t c = 0;
    const auto size =
        utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &c);
    line += size < 0    ? "\uFFFD"
            : c == '\n' ? "\\n"
            : c == '\r' ? "\\r"
            : c < 0x20  ? " "
                        : text.substr(0, size);
    text.remove_prefix(size < 0 ? 1 : size);
  }
  return text.empty() ? line : line + "...";
}

/// A part of a message, spelled out only if that is written. It must not outlast the text.
struct Quoted {
  std::string_view text;

  friend std::ostream& operator<<(std::ostream& out, Quoted quoted) {
    return out << '"' << abridged(quoted.text) << '"';
  }
};

inline Quoted in_quotes(std::string_view text) { return {text}; }

/// Likewise, for a thing with an id: example "7".
struct Named {
  std::string_view kind;
  std::string_view id;

  friend std::ostream& operator<<(std::ostream& out, Named named) {
    return out << named.kind << ' ' << in_quotes(named.id);
  }
};

}  // namespace legere::detail
