// How a product on packed weights is shared out. The weights are cut into strips of output columns that fit
// in a core's second cache. A task takes one strip past many rows, and finishes the sums while they are hot.
#pragma once

#include <algorithm>

#include "legere/backend/cpu/libraries.hpp"
#include "legere/backend/cpu/product.hpp"
#include "legere/backend/cpu/threads.hpp"

namespace legere::cpu {

struct Tiling {
  Index strip_width = 0;
  Index row_multiple = 0;  ///< The rows that the kernel takes at once.
  Index most_rows = 0;     ///< A multiple of that.
};

struct Tile {
  Index top = 0;
  Index rows = 0;
  Index strip = 0;
  Index left = 0;
  Index columns = 0;
};

/// Calls `body(tile, sums)` for each tile of c, where sums is the thread's own [most_rows, strip_width].
template <class Sum, class Body>
void for_tiles(int threads, Tensor c, const Tiling& tiling, const Body& body) {
  constexpr Index tasks_per_thread = 8;  // Enough that the last ones end nearly together.
  const Index strips = divide_up(c.columns, tiling.strip_width);
  const Index sharing = omp_in_parallel() != 0 ? 1 : threads;
  Index bands = std::max(divide_up(c.rows, tiling.most_rows), divide_up(tasks_per_thread * sharing, strips));
  // Each thread then has rows of its own, if there are enough to repay its reading all the weights.
  if (c.rows >= 128 * sharing) bands = round_up(bands, sharing);
  const Index height = round_up(divide_up(c.rows, bands), tiling.row_multiple);
  run_workers(threads, divide_up(c.rows, height) * strips, [&] {
    return [&, sums = Scratch<Sum>(height, tiling.strip_width)](Index task) mutable {
      const Index top = task / strips * height;
      const Index left = task % strips * tiling.strip_width;
      body(Tile{top, std::min(height, c.rows - top), task % strips, left,
                std::min(tiling.strip_width, c.columns - left)},
           sums.view());
    };
  });
}

/// c = activation(product + bias), or c += product, on a tile, where `product(row of the tile, Lanes)` gives
/// one vector.
template <class Out, class Functions, class Source>
[[gnu::flatten]] void finish_tile(const Product& p, const Tile& tile, const Source& product) {
  const float* bias = p.bias ? p.bias.row<float>(0) + tile.left : nullptr;
  const auto own = [&](const Tensor& matrix) { return matrix.row<Out>(tile.top) + tile.left; };
  Out* const out = own(p.c);
  const Index stride = p.c.stride;
  const Index rows = tile.rows;
  if (p.add) {
    return for_lanes<float>(tile.columns, [=](Lanes at) {
      for (Index row = 0; row < rows; ++row)
        at.put(out + row * stride, at.of(out + row * stride) + product(row, at));
    });
  }
  Out* const before = p.before_activation ? own(p.before_activation) : nullptr;
  with_activation(p.activation, [=, before_stride = p.before_activation.stride](auto kind) {
    for_lanes<float>(tile.columns, [=](Lanes at) {
      const Vector<float> own_bias = bias != nullptr ? at.of(bias) : Vector<float>(0);
      for (Index row = 0; row < rows; ++row) {
        const Vector<float> sum = product(row, at) + own_bias;
        if (kind() != Activation::none && before != nullptr) at.put(before + row * before_stride, sum);
        at.put(out + row * stride, activate<kind(), Functions>(sum).value);
      }
    });
  });
}

}  // namespace legere::cpu
