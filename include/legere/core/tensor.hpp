// A view of a row-major matrix in a device's memory. Its element type is a run-time value, so the model
// is compiled once for every precision.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <type_traits>

#include "legere/core/bfloat16.hpp"
#include "legere/core/error.hpp"

namespace legere {

using Index = std::int64_t;

constexpr Index divide_up(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
constexpr Index round_up(Index value, Index multiple) { return divide_up(value, multiple) * multiple; }

enum class DType : std::uint8_t { fp32, fp64, bf16, int32 };

constexpr Index size_of(DType type) { return type == DType::fp64 ? 8 : type == DType::bf16 ? 2 : 4; }

constexpr std::string_view name_of(DType type) {
  return std::array{"fp32", "fp64", "bf16", "int32"}[static_cast<std::size_t>(type)];
}

template <class T>
constexpr DType dtype_of = std::is_same_v<const T, const float>      ? DType::fp32
                           : std::is_same_v<const T, const double>   ? DType::fp64
                           : std::is_same_v<const T, const Bfloat16> ? DType::bf16
                                                                     : DType::int32;

/// Default-constructed, it stands for an absent argument.
struct Tensor {
  void* data = nullptr;
  DType type = DType::fp32;
  Index rows = 0;
  Index columns = 0;
  Index stride = 0;  ///< Elements from one row to the next.

  explicit operator bool() const { return data != nullptr; }
  Index size() const { return rows * columns; }

  Tensor row_range(Index first, Index count) const {
    return {at(first * stride), type, count, columns, stride};
  }
  Tensor column_range(Index first, Index count) const { return {at(first), type, rows, count, stride}; }
  /// The same elements in another shape. The view must have no gaps between its rows.
  Tensor reshaped(Index new_rows, Index new_columns) const {
    return {data, type, new_rows, new_columns, new_columns};
  }

  /// Only for memory that the calling processor can address.
  template <class T>
  T* row(Index index) const {
    return static_cast<T*>(data) + index * stride;
  }

 private:
  void* at(Index element) const { return static_cast<std::byte*>(data) + element * size_of(type); }
};

/// A contiguous range in the host's memory, as one row.
template <class Range>
Tensor host_tensor(Range&& values) {
  using Element = std::remove_cvref_t<decltype(*std::data(values))>;
  const Index size = std::ssize(values);
  return {const_cast<Element*>(std::data(values)), dtype_of<Element>, 1, size, size};
}

inline void require_shape(std::string_view operation, const Tensor& tensor, Index rows, Index columns) {
  require(tensor.rows == rows && tensor.columns == columns, operation, ": expected shape [", rows, ", ",
          columns, "], found [", tensor.rows, ", ", tensor.columns, "]");
}

/// Owns device memory.
using Buffer = std::shared_ptr<void>;

struct OwnedTensor {
  Tensor view{};
  Buffer storage{};
};

}  // namespace legere
