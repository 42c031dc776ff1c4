// Products in int8: weights with a scale for each output channel, fixed when they are packed, and activations
// with a scale for each token. The integer sums are exact, so a row's result does not depend on the other
// rows, on the threads or on the kernel.
//
// Training's weights change at each step, so its products round both sides as they go. The forward product is
// prediction's. The gradient of the weights sums over tokens, and so has its scales for each channel.
#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "legere/backend/cpu/integer_kernel.hpp"
#include "legere/backend/cpu/lines.hpp"
#include "legere/backend/cpu/panel_multiplier.hpp"

namespace legere::cpu {

class Int8Multiplier final : public Multiplier {
 public:
  Int8Multiplier(int threads, std::unique_ptr<const IntegerKernel> kernel)
      : threads_(threads), kernel_(std::move(kernel)), tiling_(kernel_->tiling()), in_fp32_(threads) {}

  std::string description() const override { return "int8: " + kernel_->description(); }

  Operand pack(const OwnedTensor& weight) const override {
    const Tensor& w = weight.view;
    const auto packing =
        std::make_shared<const Packing>(packed({w}, ChannelFactors::balancing(column_squares(w))));
    return {.matrix = {packing->storage.get(), DType::int32, w.rows, w.columns, w.columns},
            .packing = packing,
            .quantized = true};
  }

  Operand pack_unquantized(const OwnedTensor& weight) const override { return in_fp32_.pack(weight); }

  bool nests() const override { return true; }

  void multiply(const Product& p) const override {
    if (!p.quantized) return in_fp32_.multiply(p);
    p.check_shapes();
    if (p.c.size() == 0) return;
    const Lines a{p.a, p.transpose_a};
    const Lines b{p.b, !p.transpose_b};
    if (p.b_packing != nullptr) return multiply(p, a, *static_cast<const Packing*>(p.b_packing));
    if (p.transpose_b) return multiply(p, a, packed(b, ChannelFactors::balancing(column_squares(p.b))));
    // Gradients gain nothing from balancing. A long sum goes in parts, which fit the cache and have finer
    // scales.
    constexpr Index longest_sum = 2048;
    Product part = p;
    for (Index first = 0; first < p.depth(); first += longest_sum, part.add = true) {
      const Index depth = std::min(longest_sum, p.depth() - first);
      multiply(part, a.part(first, depth), packed(b.part(first, depth), ChannelFactors::signs(depth)));
    }
  }

 private:
  /// The b of a product.
  struct Packing {
    ChannelFactors factors;
    std::vector<float> scales;  ///< Padded to whole strips.
    Index strip_bytes;
    Buffer storage;

    void* strip(Index index) const { return static_cast<std::byte*>(storage.get()) + index * strip_bytes; }
  };

  Packing packed(const Lines& b, ChannelFactors factors) const {
    const Index words = words_for(b.length());
    const Index width = tiling_.strip_width;
    const Index strips = divide_up(b.count(), width);
    const Index bytes = kernel_->strip_bytes(words);
    Packing packing{std::move(factors), std::vector<float>(strips * width), bytes, allocate(strips * bytes)};
    run_workers(threads_, strips, [&] {
      return [&, quantizer = Quantizer(packing.factors), reader = LineReader(b),
              integers = Scratch<std::uint32_t>(width, words)](Index strip) mutable {
        const Index count = std::min(width, b.count() - strip * width);
        if (count < width) zero(integers.view());
        reader.read(strip * width, count, [&](Index line, const float* values) {
          packing.scales[line] = quantizer.weights(values, integers[line % width]);
        });
        kernel_->pack_strip(integers.view(), packing.strip(strip));
      };
    });
    return packing;
  }

  void multiply(const Product& p, const Lines& a, const Packing& b) const {
    const Index padding = round_up(a.count(), tiling_.row_multiple) - a.count();
    Scratch<std::uint32_t> integers(a.count() + padding, words_for(a.length()));
    zero(integers.view().row_range(a.count(), padding));
    std::vector<float> scales(a.count());
    run_workers(threads_, divide_up(a.count(), rows_per_task), [&] {
      return [&, quantizer = Quantizer(b.factors), reader = LineReader(a)](Index task) mutable {
        const Index first = task * rows_per_task;
        reader.read(first, std::min(rows_per_task, a.count() - first), [&](Index line, const float* values) {
          scales[line] = quantizer.activations(values, integers[line]);
        });
      };
    });

    const Index step = kernel_->rows_at_once();
    for_tiles<std::int32_t>(threads_, p.c, tiling_, [&](const Tile& tile, Tensor sums) {
      const Index end = tile.top + tile.rows;
      const Tensor c = p.c.column_range(tile.left, tile.columns);
      for (Index top = tile.top; top < end; top += step) {
        const Index rows = std::min(step, end - top);
        kernel_->multiply(integers.view().row_range(top, rows), b.strip(tile.strip), sums,
                          c.row_range(top + rows, std::min(step, end - top - rows)));
        finish_tile<QuickMath>(
            p, {top, rows, tile.strip, tile.left, tile.columns},
            [sums = sums.row<std::int32_t>(0), stride = sums.stride, of_rows = &scales[top],
             of_columns = &b.scales[tile.left]](Index row, Lanes at) {
              return to_floats(load_bits<SignedWords>(sums + row * stride + at.first)) *
                     (load_vector(of_columns + at.first) * Vector<float>(of_rows[row]));
            });
      }
    });
  }

  std::vector<float> column_squares(Tensor w) const {
    std::vector<float> squares(w.columns);
    const Index chunk = std::max<Index>(round_up(divide_up(w.columns, threads_), 16), 128);
    with_element_type<Bfloat16>(w.type, [&]<class Entry>(Entry) {
      for_chunks(threads_, w.columns, chunk, [&](Index left, Index count) {
        float* sums = &squares[left];
        for (Index row = 0; row < w.rows; ++row) {
          const Entry* values = w.row<Entry>(row) + left;
          for_lanes<float>(
              count, [=](Lanes at) { at.put(sums, xsimd::fma(at.of(values), at.of(values), at.of(sums))); });
        }
      });
    });
    return squares;
  }

  int threads_;
  std::unique_ptr<const IntegerKernel> kernel_;
  Tiling tiling_;
  PanelMultiplier in_fp32_;
};

}  // namespace legere::cpu
