// Reading a UTF-8 file, gzipped or not: whole, or if it holds JSON lines, piece by piece.
#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "legere/core/error.hpp"
#include "legere/core/json.hpp"
#include "legere/core/utf8.hpp"
#include "legere/data/input.hpp"

namespace legere {

inline constexpr std::size_t max_text_size = std::size_t{1} << 31;
/// As the size of a piece: the whole file.
inline constexpr std::size_t at_once = std::string::npos;

namespace detail {

inline constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
inline constexpr std::string_view leading_space = " \t\r\n\xEF\xBB\xBF";

inline bool opens_as_json(std::string_view text) {
  const std::size_t first = text.find_first_not_of(leading_space);
  return first != std::string_view::npos && (text[first] == '{' || text[first] == '[');
}

class TextReader {
 public:
  struct Piece {
    std::string text;
    std::size_t line = 1;  ///< Where it starts.
  };

  /// `limit` is on the bytes of one piece.
  explicit TextReader(const std::filesystem::path& file, std::size_t limit = max_text_size)
      : input_(file), limit_(limit) {}

  const std::string& name() const { return input_.name(); }
  bool at_end() const { return ended_; }

  /// Whole JSON values: `enough` bytes of them, or fewer if a pipe pauses. Any other text comes at once.
  Piece next(std::size_t enough = at_once) {
    std::size_t cut = 0;
    while (!ended_ && (cut == 0 || (cut < enough && !input_.is_waiting()))) {
      const std::size_t before = bytes_.size();
      ended_ = !input_.append_to(bytes_);
      require(bytes_.size() <= limit_, name(), ": larger than the limit of ", limit_ >> 20, " MiB");
      if (enough != at_once) cut = last_line_between_values(before).value_or(cut);
    }
    Piece piece{std::move(bytes_), line_};
    bytes_ = ended_ ? "" : piece.text.substr(cut);
    piece.text.resize(piece.text.size() - bytes_.size());
    if (piece.text.starts_with(byte_order_mark)) piece.text.erase(0, byte_order_mark.size());
    count_and_check_lines(piece.text);
    return piece;
  }

 private:
  /// A line that ends inside a string counts too, so that the parser refuses it without delay.
  std::optional<std::size_t> last_line_between_values(std::size_t from) {
    const std::string_view added = std::string_view(bytes_).substr(from);
    if (!is_json_ && added.find_first_not_of(leading_space) != std::string_view::npos)
      is_json_ = opens_as_json(added);
    std::optional<std::size_t> found;
    if (!is_json_.value_or(false)) return found;
    for (const char c : added) {
      nesting_.pass(c);
      ++from;
      if (c == '\n' && (nesting_.depth() == 0 || nesting_.in_string())) found = from;
    }
    return found;
  }

  void count_and_check_lines(std::string_view text) {
    try {
      for (std::size_t at = 0; at < text.size(); at += code_point_at(text, at).size)
        line_ += text[at] == '\n' ? 1 : 0;
    } catch (const Error&) {
      fail(name(), ":", line_, ": the text is not UTF-8; save the file as UTF-8");
    }
  }

  Input input_;
  std::size_t limit_;
  std::string bytes_;  ///< Read, and not yet handed out.
  std::size_t line_ = 1;
  std::optional<bool> is_json_;
  JsonNesting nesting_;
  bool ended_ = false;
};

}  // namespace detail

/// The text of `file` ("-" is standard input) without a byte-order mark. Line ends stay as they are.
/// Refuses bytes that are not UTF-8, and more than `limit` of them once unzipped.
inline std::string read_text(const std::filesystem::path& file, std::size_t limit = max_text_size) {
  return detail::TextReader(file, limit).next().text;
}

}  // namespace legere
