// Cutting a JSON or JSON-lines text into records that know their line, and reading their fields.
//
// Only brackets and quotes are followed here; the JSON library parses each piece. Cutting first keeps the
// file's order and any repeated keys, which a parsed object loses, and holds one record's tree at a time.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "legere/core/error.hpp"
#include "legere/core/json.hpp"
#include "legere/data/strings.hpp"
#include "legere/data/text_file.hpp"

namespace legere::detail {

/// A piece of a file's text.
class JsonSlice {
 public:
  using Visit = std::function<void(const JsonSlice&)>;

  JsonSlice(std::string_view file, std::string_view text, std::size_t line = 1)
      : file_(file), text_(text), line_(line) {}

  std::string where() const { return std::string(file_) + ":" + std::to_string(line_); }

  Json parse() const {
    try {
      return Json::parse(text_);
    } catch (const Json::parse_error& error) {
      // "[kind] parse error at line 1, column 9: cause", whose position counts from this slice.
      std::string_view cause = error.what();
      cause = cause.substr(cause.find(": ") + 2);
      cause = cause.substr(0, cause.find("; last read"));
      std::size_t at = std::min(error.byte - 1, text_.size());
      while (at > 0 && at < text_.size() && !starts_code_point(text_[at])) --at;
      const std::size_t line = line_ + count_lines(text_.substr(0, at));
      fail(file_, ":", line, ": not JSON",
           at < text_.size() ? " at '" + abridged(text_.substr(at), 20) + "'" : "", ": ", cause,
           line == line_ ? "" : concat(" (in the value that starts on line ", line_, ")"));
    } catch (const Json::out_of_range&) {
      fail(where(), ": a number is too large");
    }
  }

  /// Visits the objects of a text of JSON lines, JSON arrays or JSON documents.
  void each_record(const std::function<void(const JsonSlice&, const Json&)>& visit) const {
    const Visit record = [&](const JsonSlice& slice) {
      const Json value = slice.parse();
      if (!value.is_object())
        fail(slice.where(), ": expected a JSON object but found ", abridged(slice.text_));
      visit(slice, value);
    };
    each_value([&](const JsonSlice& slice) {
      if (slice.text_.starts_with('[')) {
        slice.each_element(record);
      } else {
        record(slice);
      }
    });
  }

  void each_element(const Visit& visit) const { inside('[', ']').each_value(visit); }

  void each_member(const std::function<void(const std::string&, const JsonSlice&)>& visit) const {
    std::optional<std::string> key;
    inside('{', '}').each_value([&](const JsonSlice& slice) {
      if (key) {
        visit(*key, slice);
        key.reset();
      } else {
        key = slice.parse().get<std::string>();
      }
    });
  }

 private:
  static constexpr std::string_view separators = " \t\r\n,:";

  static std::size_t count_lines(std::string_view text) {
    return static_cast<std::size_t>(std::ranges::count(text, '\n'));
  }

  JsonSlice inside(char open, char close) const {
    require(text_.starts_with(open) && text_.ends_with(close), where(), ": expected ", open, "...", close,
            " but found ", abridged(text_));
    return {file_, text_.substr(1, text_.size() - 2), line_};
  }

  /// The length of the value that opens this slice.
  std::size_t value_size() const {
    JsonNesting nesting;
    for (std::size_t at = 0; at < text_.size(); ++at) {
      const bool inside = nesting.depth() > 0;
      if (!inside && !nesting.in_string() && separators.contains(text_[at])) return at;
      nesting.pass(text_[at]);
      if (nesting.depth() > max_json_depth) refuse_nesting(at);
      if (inside && nesting.depth() == 0) return at + 1;
    }
    if (nesting.depth() > 0) parse();  // Something is left open, and the parser can say what.
    return text_.size();
  }

  /// A stray quote or bracket also makes the depth run away, and is the likelier cause.
  [[noreturn]] void refuse_nesting(std::size_t at) const {
    const std::string_view head = text_.substr(0, at);
    try {
      [[maybe_unused]] const Json unfinished = Json::parse(head);
    } catch (const Json::parse_error& error) {
      if (error.byte <= head.size()) JsonSlice(file_, head, line_).parse();
    } catch (const Json::out_of_range&) {
      JsonSlice(file_, head, line_).parse();
    }
    fail(where(), ": nested more than ", max_json_depth, " levels deep");
  }

  void each_value(const Visit& visit) const {
    JsonSlice rest = *this;
    const auto skip = [&](std::size_t size) {
      rest.line_ += count_lines(rest.text_.substr(0, size));
      rest.text_.remove_prefix(size);
    };
    while (!rest.text_.empty()) {
      if (separators.contains(rest.text_.front())) {
        skip(1);
      } else if (rest.text_.starts_with(byte_order_mark)) {  // Left where files were joined.
        skip(byte_order_mark.size());
      } else {
        const std::size_t size = rest.value_size();
        visit({file_, rest.text_.substr(0, size), rest.line_});
        skip(size);
      }
    }
  }

  std::string_view file_;
  std::string_view text_;
  std::size_t line_;
};

/// The first of `keys` that `record` has and that is not null.
inline const Json* find_field(const Json& record, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    const auto found = record.find(key);
    if (found != record.end() && !found->is_null()) return &*found;
  }
  return nullptr;
}

inline const Json& required_field(const Json& record, std::initializer_list<const char*> keys) {
  const Json* value = find_field(record, keys);
  if (value == nullptr) fail("no \"", *keys.begin(), "\" field");
  return *value;
}

inline const Json& list_field(const Json& record, const char* key) {
  const Json& value = required_field(record, {key});
  require(value.is_array(), "\"", key, "\" should be a list, not ", value.type_name());
  return value;
}

/// A string, or a number or truth value as JSON writes it: exporters turn "16" and "true" into those.
inline std::string as_text(const Json& value, std::string_view what) {
  if (value.is_string()) return value.get<std::string>();
  require(value.is_number() || value.is_boolean(), "\"", what, "\" should be text, not ", value.type_name());
  return value.dump();
}

inline std::string text_field(const Json& record, std::initializer_list<const char*> keys) {
  return as_text(required_field(record, keys), *keys.begin());
}

/// The number that a value is, or spells as text; anything else gives no number.
inline Json to_number(const Json& value) {
  const auto* text = value.get_ptr<const std::string*>();
  if (text != nullptr && text->size() <= 64) return Json::parse(*text, nullptr, false);
  return value.is_number() ? value : Json();
}

/// A whole number from 0, written as 2, 2.0 or "2".
inline std::optional<std::size_t> to_index(const Json& value) {
  const Json parsed = to_number(value);
  if (parsed.is_number_unsigned()) return parsed.get<std::size_t>();
  if (!parsed.is_number_float()) return std::nullopt;
  const auto real = parsed.get<double>();
  if (real < 0 || real > 0x1p53 || real != std::floor(real)) return std::nullopt;
  return static_cast<std::size_t>(real);
}

inline std::size_t as_index(const Json& value, std::string_view what) {
  const std::optional<std::size_t> index = to_index(value);
  if (!index) fail("\"", what, "\" should be a whole number from 0, not ", abridged(value.dump()));
  return *index;
}

/// 7, 7.0 and "7" are one id.
inline std::string as_id(const Json& value) {
  const std::optional<std::size_t> index = value.is_number() ? to_index(value) : std::nullopt;
  return index ? std::to_string(*index) : as_text(value, "id");
}

/// The record's own id (MRQA's is "qid"), or else its position.
inline std::string id_of(const Json& record, std::size_t position) {
  const Json* id = find_field(record, {"qid", "id"});
  return id != nullptr ? as_id(*id) : std::to_string(position);
}

}  // namespace legere::detail
