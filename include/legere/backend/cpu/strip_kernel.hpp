// Products of matrices of words, of two bf16 or four 8-bit integers each. The right side is packed into
// strips of columns, and a kernel multiplies some rows of the left side by one strip.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "legere/backend/cpu/shuffle.hpp"
#include "legere/backend/cpu/small_product.hpp"
#include "legere/backend/cpu/tiles.hpp"
#include "legere/core/spares.hpp"

namespace legere::cpu {

enum class Elements : std::uint8_t { bf16, int8 };

/// A sum is padded to a multiple of this many words.
inline constexpr Index word_multiple = 16;

/// Its matrices are int32 tensors.
class StripKernel {
 public:
  /// Unless a kernel packs them otherwise, strips are made of panels [words, panel_columns].
  static constexpr Index panel_columns = 64;

  StripKernel() = default;
  StripKernel(const StripKernel&) = delete;
  StripKernel& operator=(const StripKernel&) = delete;
  virtual ~StripKernel() = default;

  virtual std::string description() const = 0;
  virtual Tiling tiling() const { return {panel_columns, block_rows, 96 * block_rows}; }
  /// The most rows of one call to `multiply`.
  virtual Index rows_at_once() const { return block_rows; }
  /// The rows that a call on so many may read and write.
  virtual Index padded_rows(Index rows) const { return rows; }
  virtual Index strip_words(Index words) const { return tiling().strip_width * words; }

  /// `lines` is [strip_width, words].
  virtual void pack_strip(Tensor lines, Tensor strip) const {
    for (Index left = 0; left < lines.rows; left += panel_columns)
      transpose_words(lines.row_range(left, panel_columns), panel(strip, left, lines.columns));
  }

  /// sums [rows, strip_width] = a linesᵀ, where the rows of both have no gaps. `upcoming` is what the caller
  /// writes next, for the kernel to fetch meanwhile.
  virtual void multiply(const Tensor& a, const Tensor& strip, const Tensor& sums,
                        const Tensor& upcoming) const = 0;

  static Tensor panel(Tensor strip, Index left, Index words) {
    return strip.column_range(left * words, panel_columns * words).reshaped(words, panel_columns);
  }
};

template <class Sums>
class PanelKernel final : public StripKernel {
 public:
  std::string description() const override { return concat("our own, on ", Sums::name); }

  void multiply(const Tensor& a, const Tensor& strip, const Tensor& sums,
                const Tensor& upcoming) const override {
    using Element = typename Sums::Element;
    prefetch(upcoming);
    for_row_blocks(a.rows, [&](auto rows, Index row) {
      for (Index left = 0; left < panel_columns; left += Sums::vectors * Sums::width) {
        multiply_block<rows(), Sums::vectors>(
            Sums{}, Strided<Element>{a.row<Element>(row), a.columns, 1}, strip.row<Element>(0) + left,
            panel_columns, sums.row<typename Sums::Result>(row) + left, panel_columns, a.columns, false);
      }
    });
  }
};

/// A row for each strip of a right side with so many lines.
inline OwnedTensor strips_for(const StripKernel& kernel, Index lines, Index words,
                              const SpareMatrices& from) {
  return from.borrow(DType::int32, divide_up(lines, kernel.tiling().strip_width), kernel.strip_words(words));
}

/// Calls `finish(tile, sums)` on the tiles of c, a few rows at a time. `a` has the kernel's padding.
template <class Finish>
void multiply_by_strips(int threads, const StripKernel& kernel, Tensor a, Tensor strips, Tensor c,
                        const Finish& finish) {
  const Index step = kernel.rows_at_once();
  for_tiles<std::int32_t>(threads, c, kernel.tiling(), [&](const Tile& tile, Tensor sums) {
    const Index end = tile.top + tile.rows;
    const Tensor own = c.column_range(tile.left, tile.columns);
    const Tensor strip = strips.row_range(tile.strip, 1);
    Lookahead next(strips.row_range((tile.strip + 1) % strips.rows, 1), divide_up(tile.rows, step));
    for (Index top = tile.top; top < end; top += step) {
      const Index rows = std::min(step, end - top);
      next.advance();
      kernel.multiply(a.row_range(top, rows), strip, sums,
                      own.row_range(top + rows, std::min(step, end - top - rows)));
      for (Index row = 0; row < rows; row += block_rows) {
        const Index count = std::min<Index>(block_rows, rows - row);
        if (rows > block_rows)
          prefetch(own.row_range(top + row + count, std::min(count, rows - row - count)));
        finish(Tile{top + row, count, tile.strip, tile.left, tile.columns}, sums.row_range(row, count));
      }
    }
  });
}

}  // namespace legere::cpu
