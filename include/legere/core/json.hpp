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

inline Json parse_json(std::string_view text, std::string_view source) {
  return reading_json(source, [&] { return Json::parse(text); });
}

inline Json read_json(const std::filesystem::path& path) {
  return parse_json(read_file(path), path.string());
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
