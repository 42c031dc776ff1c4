// A file of settings in a checkpoint folder (config.json, legere.json), read with checks that name the key.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>

#include "legere/core/json.hpp"

namespace legere {

class Config {
 public:
  /// No settings at all.
  Config() = default;

  /// A released config.json has about a kilobyte.
  explicit Config(const std::filesystem::path& file, std::size_t limit = 16 << 20)
      : source_(file.string()), values_(read_json(file, limit)) {
    require(values_.is_object(), source_, ": expected a JSON object");
  }

  const std::string& source() const { return source_; }
  const Json& values() const { return values_; }

  /// Null counts as absent.
  template <class T>
  std::optional<T> find(const std::string& key) const {
    const auto found = values_.find(key);
    if (found == values_.end() || found->is_null()) return std::nullopt;
    return reading_json(source_ + ": " + key, [&] { return found->template get<T>(); });
  }

  template <class T>
  T get(const std::string& key, T fallback) const {
    return find<T>(key).value_or(std::move(fallback));
  }

  std::int64_t size(const std::string& key, std::int64_t fallback, std::int64_t least = 1,
                    std::int64_t most = 1 << 24) const {
    const double value = get(key, static_cast<double>(fallback));
    require(value >= least && value <= most && value == static_cast<std::int64_t>(value), source_, ": ", key,
            " must be a whole number from ", least, " to ", most, ", not ", value);
    return static_cast<std::int64_t>(value);
  }

  /// For legere's own files.
  void require_format(int newest) const {
    const auto format = size("format", newest);
    require(format <= newest, source_, ": has format ", format,
            ", from a newer legere; this one reads up to ", newest);
  }

  double rate(const std::string& key, double fallback) const {
    const double value = get(key, fallback);
    require(value >= 0 && value < 1, source_, ": ", key, " must be at least 0 and below 1, not ", value);
    return value;
  }

 private:
  std::string source_;
  Json values_ = Json::object();
};

}  // namespace legere
