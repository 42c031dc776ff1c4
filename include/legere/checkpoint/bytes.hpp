// Reading numbers out of bytes that nobody has vouched for.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "legere/core/error.hpp"
#include "legere/core/quoting.hpp"

namespace legere::detail::weight_files {

static_assert(std::endian::native == std::endian::little, "Checkpoints need a little-endian processor.");

/// Checkpoint files promise no alignment.
template <class T>
T load_unaligned(const char* at) {
  T value;
  std::memcpy(&value, at, sizeof(T));
  return value;
}

/// Hands out bytes from the front, and throws rather than pass the end.
class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes) : rest_(bytes) {}

  std::string_view take(std::uint64_t count) {
    require(count <= rest_.size(), "cut short or corrupt: ", count, " bytes are needed where ", rest_.size(),
            " remain");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  template <class T>
  T number() {
    return load_unaligned<T>(&take(sizeof(T)).front());
  }

  std::string_view rest() const { return rest_; }

 private:
  std::string_view rest_;
};

}  // namespace legere::detail::weight_files
