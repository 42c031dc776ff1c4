// Lists and dicts in a table's cell. pandas and Hugging Face datasets write them as Python prints them:
//
//     {'text': array(["Zoë's", 'Ann'], dtype=object), 'answer_start': array([0, 9], dtype=int32)}
//     ['storm' 'strike']
#pragma once

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <string>
#include <string_view>

#include "legere/core/json.hpp"

namespace legere::detail {

/// Respells such a literal as JSON, and leaves it to the JSON parser to refuse what is none.
class PythonLiteral {
 public:
  static std::string as_json(std::string_view literal) {
    PythonLiteral reader(literal);
    while (!reader.rest_.empty()) reader.step();
    return reader.json_;
  }

 private:
  explicit PythonLiteral(std::string_view literal) : rest_(literal) {}

  std::string_view take(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  /// NumPy puts no commas between values.
  void add_value(std::string_view text) {
    if (!json_.empty() && !std::string_view("[{,:").contains(json_.back())) json_ += ',';
    json_ += text;
  }

  void step() {
    const std::size_t word_size = rest_.find_first_of("[]{}(),:'\" \t\r\n");
    if (word_size > 0) return add_word(take(word_size));
    const std::string_view mark = take(1);
    if (mark == "'" || mark == "\"") return add_string(mark.front());
    if (mark == "[" || mark == "{") return add_value(mark);
    if (mark.find_first_of("]},:") == 0) json_ += mark;
  }

  void add_word(std::string_view word) {
    if (rest_.starts_with('(')) return;  // array(...), np.int64(...)
    if (word.starts_with("dtype=") && json_.ends_with(',')) {
      json_.pop_back();
      take(rest_.find(')'));
      return;
    }
    add_value(word == "None" ? "null" : word == "True" ? "true" : word == "False" ? "false" : word);
  }

  void add_string(char quote) {
    std::string text;
    while (!rest_.starts_with(quote)) {
      require(!rest_.empty(), "a quotation is never closed");
      const std::string_view next = take(1);
      text += next == "\\" ? unescaped() : next;
    }
    take(1);
    add_value(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace));
  }

  std::string unescaped() {
    const std::string_view kind = take(1);
    const std::string_view digits = take(kind == "x" ? 2 : kind == "u" ? 4 : kind == "U" ? 8 : 0);
    if (digits.empty())
      return std::string(kind == "n" ? "\n" : kind == "r" ? "\r" : kind == "t" ? "\t" : kind);
    utf8proc_int32_t code = -1;
    const char* end = std::from_chars(&digits.front(), &digits.back() + 1, code, 16).ptr;
    require(end == &digits.back() + 1 && code >= 0 && utf8proc_codepoint_valid(code),
            "an escape is malformed");
    std::array<utf8proc_uint8_t, 4> bytes{};
    return {bytes.begin(), bytes.begin() + utf8proc_encode_char(code, bytes.data())};
  }

  std::string_view rest_;
  std::string json_;
};

/// A list or an object, written in JSON or in Python.
inline Json parse_literal(std::string_view text, std::string_view source) {
  if (Json::accept(text)) return parse_json(text, source);
  return parse_json(reading_at(source, [&] { return PythonLiteral::as_json(text); }), source);
}

}  // namespace legere::detail
