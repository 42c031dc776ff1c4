// Where a tensor's elements lie in a file and how they are encoded: what every format's parser returns.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "legere/checkpoint/bytes.hpp"
#include "legere/core/bfloat16.hpp"
#include "legere/core/error.hpp"

namespace legere::detail::weight_files {

inline constexpr std::size_t max_rank = 16;
inline constexpr std::size_t max_name_size = 1024;
/// Leaves room to count a tensor's bits in 64-bit arithmetic.
inline constexpr std::int64_t max_elements = std::int64_t{1} << 48;

/// IEEE half precision: a sign, 5 bits of exponent biased by 15, and 10 bits of fraction.
inline float half_to_float(std::uint16_t half) {
  const std::uint32_t sign = (half & 0x8000U) << 16;
  const std::uint32_t magnitude = half & 0x7FFFU;
  // Subnormals go through an integer, so that a flush-to-zero mode cannot lose them.
  const auto subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  const std::uint32_t new_bias = magnitude >= 0x7C00U ? 255 - 31 : 127 - 15;
  const std::uint32_t normal = (magnitude << 13) + (new_bias << 23);
  return std::bit_cast<float>(sign | (magnitude < 0x0400U ? subnormal : normal));
}

/// Converts `out.size()` elements that lie `stride` elements apart.
using Decode = void (*)(const char* from, std::int64_t stride, std::span<float> out);

template <class Stored, auto to_float>
void decode_as(const char* from, std::int64_t stride, std::span<float> out) {
  const std::size_t step = static_cast<std::size_t>(stride) * sizeof(Stored);
  for (std::size_t i = 0; i < out.size(); ++i) out[i] = to_float(load_unaligned<Stored>(from + i * step));
}

template <class Stored>
float cast_to_float(Stored value) {
  return static_cast<float>(value);
}

inline float bfloat16_to_float(Bfloat16 value) { return value.value(); }

inline void decode_float(const char* from, std::int64_t stride, std::span<float> out) {
  if (stride == 1) {
    std::memcpy(out.data(), from, out.size_bytes());
  } else {
    decode_as<float, cast_to_float<float>>(from, stride, out);
  }
}

struct ElementType {
  std::string_view name{};  ///< As safetensors spells it.
  std::int64_t bits = 0;
  std::string_view torch_storage{};  ///< The class in module `torch` that a pickle names.
  Decode decode = nullptr;           ///< Null for types that are listed but cannot be read.
};

inline constexpr std::array<ElementType, 22> element_types{{
    {"F32", 32, "FloatStorage", decode_float},
    {"F16", 16, "HalfStorage", decode_as<std::uint16_t, half_to_float>},
    {"BF16", 16, "BFloat16Storage", decode_as<Bfloat16, bfloat16_to_float>},
    {"F64", 64, "DoubleStorage", decode_as<double, cast_to_float<double>>},
    {"I64", 64, "LongStorage"},
    {"I32", 32, "IntStorage"},
    {"I16", 16, "ShortStorage"},
    {"I8", 8, "CharStorage"},
    {"U8", 8, "ByteStorage"},
    {"BOOL", 8, "BoolStorage"},
    {"U64", 64},
    {"U32", 32},
    {"U16", 16},
    {"C64", 64},
    {"F8_E4M3", 8},
    {"F8_E4M3FNUZ", 8},
    {"F8_E5M2", 8},
    {"F8_E5M2FNUZ", 8},
    {"F8_E8M0", 8},
    {"F6_E2M3", 6},
    {"F6_E3M2", 6},
    {"F4", 4},
}};

/// The type whose `spelling` is `name`, or null.
inline const ElementType* find_element_type(std::string_view ElementType::* spelling, std::string_view name) {
  const auto* found = std::ranges::find(element_types, name, spelling);
  return name.empty() || found == element_types.end() ? nullptr : found;
}

/// Element (i, j, ...) lies i * strides[0] + j * strides[1] + ... elements into `bytes`.
struct TensorLayout {
  std::string name{};
  const ElementType* type = nullptr;
  std::vector<std::int64_t> shape{};
  std::vector<std::int64_t> strides{};  ///< Empty for a tensor that is contiguous and row-major.
  std::string_view bytes{};             ///< From the first element to the end of the last.
};

/// The product of `shape`. Refuses a tensor that is past the limits above.
inline std::int64_t count_elements(std::string_view name, std::span<const std::int64_t> shape) {
  require(name.size() <= max_name_size, "the name of tensor ", in_quotes(name),
          " is longer than the limit of ", max_name_size, " bytes");
  require(shape.size() <= max_rank, "tensor ", in_quotes(name), " has more than ", max_rank, " dimensions");
  std::int64_t product = 1;  // Leaves zeros out, so that an empty tensor's other sizes are bounded too.
  for (const std::int64_t size : shape) {
    require(size >= 0 && size <= max_elements / product, "tensor ", in_quotes(name),
            " has an impossible shape");
    product *= std::max<std::int64_t>(size, 1);
  }
  return std::ranges::contains(shape, 0) ? 0 : product;
}

}  // namespace legere::detail::weight_files
