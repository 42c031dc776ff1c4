// Allocating, copying and converting on the host.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "legere/backend/cpu/simd.hpp"
#include "legere/core/tensor.hpp"

namespace legere::cpu {

inline Buffer allocate(Index bytes) {
  // Huge pages cut the faults of a first touch 500-fold, and the address translations of a product.
  constexpr Index huge_page = 2 << 20;
  const Index alignment = bytes >= huge_page ? huge_page : 64;
  void* memory = std::aligned_alloc(alignment, round_up(std::max<Index>(bytes, 1), alignment));
  require(memory != nullptr, "out of memory: cannot allocate ", bytes >> 20, " MiB more");
#ifdef MADV_HUGEPAGE
  if (alignment == huge_page) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return {memory, [](void* owned) { std::free(owned); }};
}

/// Starts to bring a few rows into the cache, where their stride would keep the processor from doing so
/// itself.
[[gnu::always_inline]] inline void prefetch(const Tensor& rows) {
  const Index element = size_of(rows.type);
  const auto* first = static_cast<const std::byte*>(rows.data);
  for (Index at = 0; at < rows.columns * element; at += 64) {
    for (Index row = 0; row < rows.rows; ++row) __builtin_prefetch(first + row * rows.stride * element + at);
  }
}

/// Brings a matrix without gaps into the second cache, a share at a time, while other work goes on.
class Lookahead {
 public:
  Lookahead(const Tensor& matrix, Index shares)
      : first_(static_cast<const std::byte*>(matrix.data)),
        bytes_(matrix.size() * size_of(matrix.type)),
        share_(std::min(divide_up(bytes_, shares), largest_share)) {}

  void advance() {
    for (const Index end = std::min(done_ + share_, bytes_); done_ < end; done_ += 64)
      __builtin_prefetch(first_ + done_, 0, 2);
  }

 private:
  static constexpr Index largest_share = 8192;  ///< More would stall the processor until it had arrived.

  const std::byte* first_;
  Index bytes_;
  Index share_;
  Index done_ = 0;
};

template <class From, class To>
void convert_row(const From* from, To* to, Index count) {
#pragma omp simd
  for (Index i = 0; i < count; ++i) to[i] = convert<To>(from[i]);
}

template <class Body>
void with_floating_type(DType type, const Body& body) {
  if (type == DType::fp64) return body(double{});
  with_element_type<Bfloat16>(type, body);
}

/// On the calling thread.
inline void copy(Tensor from, Tensor to) {
  require_shape("copy", to, from.rows, from.columns);
  if (from.size() == 0) return;
  if (from.type == to.type) {
    for (Index row = 0; row < from.rows; ++row) {
      std::memcpy(to.row_range(row, 1).data, from.row_range(row, 1).data, from.columns * size_of(from.type));
    }
    return;
  }
  with_floating_type(from.type, [&]<class From>(From) {
    with_floating_type(to.type, [&]<class To>(To) {
      for (Index row = 0; row < from.rows; ++row)
        convert_row(from.row<From>(row), to.row<To>(row), from.columns);
    });
  });
}

inline void zero(Tensor tensor) {
  for (Index row = 0; row < tensor.rows; ++row) {
    std::memset(tensor.row_range(row, 1).data, 0, tensor.columns * size_of(tensor.type));
  }
}

}  // namespace legere::cpu
