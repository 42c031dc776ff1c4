// JSON with errors that name their source.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "legere/core/error.hpp"
#include "legere/core/file.hpp"

namespace legere {

using Json = nlohmann::json;
using OrderedJson = nlohmann::ordered_json;

/// `names` are those of the enumerators, in their order.
template <class Names, class Enum>
Json json_of(const Names& names, Enum value) {
  return names.at(static_cast<std::size_t>(value));
}

/// Null for none.
template <class T>
Json json_of(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

/// Runs `read`, turning the JSON library's complaints (a wrong type, a missing key) into an Error on
/// `source`.
template <class Read>
decltype(auto) reading_json(std::string_view source, const Read& read) {
  try {
    return read();
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();  // "[json.exception.kind.id] cause"
    fail(source, ": ", message.substr(message.find("] ") + 2));
  }
}

/// The JSON library copies, compares and prints by recursion, so deeper values could overflow the stack.
inline constexpr std::size_t max_json_depth = 64;

/// Follows only the quotes and brackets of JSON text, a character at a time.
class JsonNesting {
 public:
  void pass(char c) {
    if (in_string_) {
      in_string_ = escaped_ || c != '"';
      escaped_ = !escaped_ && c == '\\';
    } else if (c == '"') {
      in_string_ = true;
    } else if (c == '{' || c == '[') {
      ++depth_;
    } else if ((c == '}' || c == ']') && depth_ > 0) {
      --depth_;
    }
  }

  std::size_t depth() const { return depth_; }
  bool in_string() const { return in_string_; }

 private:
  std::size_t depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

inline Json parse_json(std::string_view text, std::string_view source) {
  JsonNesting nesting;
  for (const char c : text) {
    nesting.pass(c);
    require(nesting.depth() <= max_json_depth, source, ": nested more than ", max_json_depth, " levels deep");
  }
  return reading_json(source, [&] { return Json::parse(text); });
}

inline Json read_json(const std::filesystem::path& path, std::size_t limit = std::size_t{1} << 30) {
  return parse_json(read_regular_file(path, limit), path.string());
}

inline void write_json(const std::filesystem::path& path, const Json& value) {
  write_file(path, value.dump(2) + "\n");
}

/// `object[key]`, or `fallback` where the key is absent or null.
template <class T>
T value_or(const Json& object, const std::string& key, T fallback) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? std::move(fallback) : found->template get<T>();
}

}  // namespace legere
