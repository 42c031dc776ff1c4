// fp32 products on weights that are packed once. BLAS packs both operands in every call; here the weights
// wait in panels of [inputs, one block's width], and the activations are read where they lie.
// Every output is summed in the same order, so a row's result does not depend on the other rows.
// Training's weights change at each step, and stay with BLAS.
#pragma once

#include <algorithm>
#include <string>

#include "legere/backend/cpu/blas_multiplier.hpp"
#include "legere/backend/cpu/shuffle.hpp"
#include "legere/backend/cpu/small_product.hpp"
#include "legere/backend/cpu/tiles.hpp"

namespace legere::cpu {

class PanelMultiplier final : public Multiplier {
 public:
  explicit PanelMultiplier(int threads) : threads_(threads), blas_(threads) {}

  /// Whether this build's vectors are the processor's widest. If not, BLAS wins, as it chooses at run time.
  static bool suits_processor() {
#ifdef __x86_64__
    return lanes<float> == (__builtin_cpu_supports("avx512f") ? 16 : 8) && __builtin_cpu_supports("fma");
#else
    return false;
#endif
  }

  std::string description() const override {
    return blas_.description() + ", in training; our own on packed weights in prediction";
  }

  Operand pack(const OwnedTensor& weight) const override {
    const Tensor& w = weight.view;
    const Buffer storage = allocate(round_up(w.rows, width) * w.columns * size_of(DType::fp32));
    const Tensor matrix{storage.get(), DType::fp32, w.rows, w.columns, w.columns};
    // Two threads that touch one fresh huge page would each wait for it to be cleared.
    const Index chunk = round_up(divide_up(w.rows, threads_), width);
    for_chunks(threads_, w.rows, chunk, [&](Index first, Index count) {
      for (Index output = first; output < first + count; output += width) {
        const Index outputs = std::min(width, w.rows - output);
        if (outputs < width) zero(panel(matrix, output));
        with_element_type<Bfloat16>(w.type, [&]<class Entry>(Entry) {
          transpose<Entry>(w.row_range(output, outputs), panel(matrix, output));
        });
      }
    });
    return {matrix, storage, storage};
  }

  bool nests() const override { return true; }

  void multiply(const Product& p) const override {
    if (p.b_packing == nullptr) return blas_.multiply(p);
    p.check_shapes();
    if (p.c.size() == 0) return;
    for_tiles<float>(threads_, p.c, {strip_width, block_rows, 128 * block_rows},
                     [&](const Tile& tile, Tensor sums) { multiply_tile(p, tile, sums); });
  }

 private:
  using Sums = RealSums<float>;
  static constexpr Index width = Sums::vectors * Sums::width;
  static constexpr Index strip_width = 64;
  static constexpr Index most_depth = 768;  ///< 192 KiB of a strip, and 18 KiB of a block's rows.

  static Tensor panel(Tensor packed, Index first_output) {
    return packed.row_range(first_output, width).reshaped(packed.columns, width);
  }

  static void multiply_tile(const Product& p, const Tile& tile, Tensor sums) {
    const Index step = divide_up(p.depth(), divide_up(p.depth(), most_depth));
    const Index next = tile.left + strip_width < p.c.columns ? tile.left + strip_width : 0;
    Lookahead upcoming(p.b.row_range(next, std::min(strip_width, p.c.columns - next)),
                       divide_up(tile.rows, block_rows) * divide_up(p.depth(), step));
    for (Index k = 0; k < p.depth(); k += step) {
      const Index depth = std::min(step, p.depth() - k);
      for_row_blocks(tile.rows, [&](auto rows, Index row) {
        upcoming.advance();
        const Strided<float> a{p.a.row<float>(tile.top + row) + k, p.a.stride, 1};
        if (k + depth == p.depth())
          prefetch(p.c.row_range(tile.top + row, rows()).column_range(tile.left, tile.columns));
        for (Index column = 0; column < tile.columns; column += width) {
          multiply_block<rows(), Sums::vectors>(Sums{}, a,
                                                panel(p.b, tile.left + column).template row<float>(k), width,
                                                sums.row<float>(row) + column, sums.stride, depth, k > 0);
        }
        if (k + depth == p.depth())
          finish(p, {tile.top + row, rows(), tile.strip, tile.left, tile.columns},
                 sums.row_range(row, rows()));
      });
    }
  }

  [[gnu::noinline]] static void finish(const Product& p, const Tile& part, Tensor sums) {
    finish_tile<float, Math<float>>(
        p, part, [=](Index row, Lanes at) { return load_vector(sums.row<float>(row) + at.first); });
  }

  int threads_;
  BlasMultiplier<float> blas_;
};

}  // namespace legere::cpu
