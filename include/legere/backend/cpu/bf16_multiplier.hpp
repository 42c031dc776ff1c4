// Products in bf16, summed in fp32. A word holds two neighbours of a sum, so a row of bf16 is a row of words
// as it lies, and columns become words by interleaving two rows.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "legere/backend/cpu/lines.hpp"
#include "legere/backend/cpu/strip_kernel.hpp"

namespace legere::cpu {

class Bf16Multiplier final : public Multiplier {
 public:
  /// The kernel's strips are made of panels.
  Bf16Multiplier(int threads, std::unique_ptr<const StripKernel> kernel)
      : threads_(threads), kernel_(std::move(kernel)), strip_width_(kernel_->tiling().strip_width) {}

  std::string description() const override { return "bf16: " + kernel_->description(); }

  Operand pack(const OwnedTensor& weight) const override {
    const Tensor& w = weight.view;
    const auto strips = std::make_shared<const OwnedTensor>(strips_of_rows(w, SpareMatrices(allocate)));
    return {.matrix = {strips->view.data, DType::bf16, w.rows, w.columns, w.columns}, .packing = strips};
  }

  bool nests() const override { return true; }

  void multiply(const Product& p) const override {
    p.check_shapes();
    if (p.c.size() == 0) return;
    if (p.b_packing != nullptr)
      return multiply(p, p.left(), static_cast<const OwnedTensor*>(p.b_packing)->view);
    if (p.transpose_b) return multiply(p, p.left(), strips_of_rows(p.b, right_sides_).view);
    // The gradient of an input is in bf16, and would be rounded after each part.
    for_parts(p, p.transpose_a ? 2048 : p.depth(),
              [&](const Product& part) { multiply(part, part.left(), strips_of_columns(part.b).view); });
  }

 private:
  static constexpr Index side = lanes<float>;

  static Index words_for(Index length) { return round_up(divide_up(length, 2), word_multiple); }

  /// `count` rows of words, with zeros beyond the matrix. They are the matrix itself where it can serve.
  OwnedTensor words_of_rows(Tensor matrix, Index count) const {
    const Index words = words_for(matrix.columns);
    const bool whole = count == matrix.rows && matrix.columns == 2 * words;
    OwnedTensor pairs{matrix};
    if (!whole || matrix.type != DType::bf16 || matrix.stride != matrix.columns) {
      pairs = left_sides_.borrow(DType::bf16, count, 2 * words);
      zero(matrix.columns < 2 * words ? pairs.view : pairs.view.row_range(matrix.rows, count - matrix.rows));
      copy(matrix, pairs.view.row_range(0, matrix.rows).column_range(0, matrix.columns));
    }
    return {{pairs.view.data, DType::int32, count, words, words}, pairs.storage};
  }

  OwnedTensor strips_of_rows(Tensor b, const SpareMatrices& room) const {
    OwnedTensor strips = strips_for(*kernel_, b.rows, words_for(b.columns), room);
    for_chunks(threads_, b.rows, strip_width_, [&](Index first, Index count) {
      kernel_->pack_strip(words_of_rows(b.row_range(first, count), strip_width_).view,
                          strips.view.row_range(first / strip_width_, 1));
    });
    return strips;
  }

  /// Calls `body(first word, left, read)` on squares that cover `columns` columns of words, where `read(i)`
  /// gives row i of the square. Beyond the matrix they are zeros.
  template <class Body>
  void for_squares(Tensor matrix, Index columns, const Body& body) const {
    require(matrix.type == DType::bf16, "a bf16 device cannot sum down columns of ", name_of(matrix.type));
    for_chunks(threads_, words_for(matrix.rows), word_multiple, [&](Index first, Index) {
      for (Index word = first; word < first + word_multiple; word += side) {
        for (Index left = 0; left < columns; left += side) {
          if (2 * (word + side) <= matrix.rows && left + side <= matrix.columns) {
            body(word, left, [top = matrix.row<Bfloat16>(2 * word) + left, stride = matrix.stride](Index i) {
              return upper_halves(load_vector(top + 2 * i * stride), load_vector(top + (2 * i + 1) * stride));
            });
            continue;
          }
          const auto row = [&](Index index) {
            if (index >= matrix.rows || left >= matrix.columns) return Vector<float>(0);
            return Lanes{left, std::min(side, matrix.columns - left)}.of(matrix.row<Bfloat16>(index));
          };
          std::array<Words, side> edge{};
          for (Index i = 0; i < side; ++i)
            edge[i] = upper_halves(row(2 * (word + i)), row(2 * (word + i) + 1));
          body(word, left, [&](Index i) { return edge[i]; });
        }
      }
    });
  }

  OwnedTensor strips_of_columns(Tensor b) const {
    constexpr Index width = StripKernel::panel_columns;
    const Index words = words_for(b.rows);
    OwnedTensor strips = strips_for(*kernel_, b.columns, words, right_sides_);
    auto* const panels = strips.view.row<std::uint32_t>(0);
    for_squares(b, strips.view.rows * strip_width_, [=](Index word, Index left, const auto& read) {
      std::uint32_t* to = panels + (left / width * words + word) * width + left % width;
      for (Index i = 0; i < side; ++i) store_bits(to + i * width, read(i));
    });
    return strips;
  }

  OwnedTensor words_of_columns(Tensor a) const {
    OwnedTensor lines =
        left_sides_.borrow(DType::int32, round_up(kernel_->padded_rows(a.columns), side), words_for(a.rows));
    for_squares(a, lines.view.rows, [to = lines.view](Index word, Index left, const auto& read) {
      transpose_words(read, to.row<std::uint32_t>(left) + word, to.stride);
    });
    return lines;
  }

  void multiply(const Product& p, const Lines& a, Tensor strips) const {
    const OwnedTensor words =
        a.are_columns ? words_of_columns(a.matrix) : words_of_rows(a.matrix, kernel_->padded_rows(a.count()));
    with_element_type<Bfloat16>(p.c.type, [&]<class Out>(Out) {
      multiply_by_strips(threads_, *kernel_, words.view, strips, p.c, [&](const Tile& tile, Tensor sums) {
        finish_tile<Out, QuickMath>(
            p, tile, [=](Index row, Lanes at) { return load_vector(sums.row<float>(row) + at.first); });
      });
    });
  }

  int threads_;
  std::unique_ptr<const StripKernel> kernel_;
  Index strip_width_;
  SpareMatrices left_sides_{allocate}, right_sides_{allocate};
};

}  // namespace legere::cpu
