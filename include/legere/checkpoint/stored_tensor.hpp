// One tensor of a mapped checkpoint file, read as fp32 in row-major order whatever its type and strides.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "legere/checkpoint/bytes.hpp"
#include "legere/checkpoint/mapped_file.hpp"
#include "legere/checkpoint/tensor_layout.hpp"
#include "legere/core/error.hpp"

namespace legere {

/// Immutable, so any number of threads may use one at once. It keeps its file mapped.
class StoredTensor {
 public:
  StoredTensor(std::shared_ptr<const detail::weight_files::MappedFile> file,
               detail::weight_files::TensorLayout layout)
      : file_(std::move(file)),
        layout_(std::move(layout)),
        size_(detail::weight_files::count_elements(layout_.name, layout_.shape)) {}

  const std::vector<std::int64_t>& shape() const { return layout_.shape; }
  std::int64_t size() const { return size_; }

  /// True for F32, F16, BF16 and F64, the types that `read` accepts.
  bool is_floating() const { return layout_.type->decode != nullptr; }

  /// Fills `out` with the elements from `first_element` on, counted in row-major order.
  void read(std::int64_t first_element, std::span<float> out) const {
    const detail::Quoted name = detail::in_quotes(layout_.name);
    require(is_floating(), file_->path().native(), ": tensor ", name, " holds ", layout_.type->name,
            ", but only F32, F16, BF16 and F64 can be read");
    require(first_element >= 0 && std::ssize(out) <= size_ - first_element, file_->path().native(),
            ": tensor ", name, " has ", size_, " elements, so ", out.size(), " cannot be read from position ",
            first_element);
    if (out.empty()) return;
    if (layout_.strides.empty()) {
      decode(first_element, 1, out);
      return;
    }
    const std::int64_t columns = layout_.shape.back();
    for (std::int64_t element = first_element; !out.empty();) {
      const std::int64_t run = std::min<std::int64_t>(columns - element % columns, std::ssize(out));
      decode(stored_position(element), layout_.strides.back(), out.first(static_cast<std::size_t>(run)));
      out = out.subspan(static_cast<std::size_t>(run));
      element += run;
    }
  }

  /// Drops this tensor's pages from resident memory. Reading it again still works.
  void release() const { file_->release(layout_.bytes); }

 private:
  std::int64_t stored_position(std::int64_t element) const {
    std::int64_t position = 0;
    for (std::size_t axis = layout_.shape.size(); axis-- > 0;) {
      position += element % layout_.shape[axis] * layout_.strides[axis];
      element /= layout_.shape[axis];
    }
    return position;
  }

  void decode(std::int64_t position, std::int64_t stride, std::span<float> out) const {
    layout_.type->decode(layout_.bytes.data() + position * layout_.type->bits / 8, stride, out);
  }

  std::shared_ptr<const detail::weight_files::MappedFile> file_;
  detail::weight_files::TensorLayout layout_;
  std::int64_t size_;
};

}  // namespace legere
