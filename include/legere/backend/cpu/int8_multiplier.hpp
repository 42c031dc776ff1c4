// Products in int8: weights with a scale for each output channel, fixed when they are packed, and activations
// with a scale for each token. The integer sums are exact, so a row's result does not depend on the other
// rows, on the threads or on the kernel.
//
// Training's weights are never packed, so it runs in fp32.
#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "legere/backend/cpu/integer_kernel.hpp"
#include "legere/backend/cpu/panel_multiplier.hpp"

namespace legere::cpu {

/// GELU to within 5e-5, which the next rounding to int8 hides, in less than half of the instructions.
struct QuickMath : Math<float> {
  /// A minimax fit up to ±4.3, beyond which the polynomial leaves [0, 1] for good.
  static V normal_cdf(const V& x, const V& /*bell*/) {
    const V fit = polynomial(x * x, 0.398852986, -0.0662256331, 0.00973095831, -0.00108065491, 8.84825472e-05,
                             -5.1254857e-06, 1.96353253e-07, -4.41987979e-09, 4.39695478e-11);
    return xsimd::min(xsimd::max(xsimd::fma(x, fit, V(0.5F)), V(0)), V(1));
  }
};

class Int8Multiplier final : public Multiplier {
 public:
  Int8Multiplier(int threads, std::unique_ptr<const IntegerKernel> kernel)
      : threads_(threads), kernel_(std::move(kernel)), tiling_(kernel_->tiling()), in_fp32_(threads) {}

  std::string description() const override { return "int8: " + kernel_->description(); }

  Operand pack(const OwnedTensor& weight) const override {
    const Tensor& w = weight.view;
    const Index words = words_for(w.columns);
    const Index strips = divide_up(w.rows, tiling_.strip_width);
    const auto packing = std::make_shared<Packing>(Packing{ChannelFactors::balancing(column_squares(w)),
                                                           std::vector<float>(strips * tiling_.strip_width),
                                                           kernel_->strip_bytes(words)});
    const Buffer storage = allocate(strips * packing->strip_bytes);
    run_workers(threads_, strips, [&] {
      return [&, quantizer = Quantizer(packing->factors), wide = Scratch<float>(1, w.columns),
              integers = Scratch<std::uint32_t>(tiling_.strip_width, words)](Index strip) mutable {
        const Index first = strip * tiling_.strip_width;
        const Index count = std::min(tiling_.strip_width, w.rows - first);
        if (count < tiling_.strip_width) zero(integers.view());
        for (Index i = 0; i < count; ++i) {
          copy(w.row_range(first + i, 1), wide.view());
          packing->scales[first + i] = quantizer.weights(wide[0], integers[i]);
        }
        kernel_->pack_strip(integers.view(), packing->strip(storage.get(), strip));
      };
    });
    return {{storage.get(), DType::int32, w.rows, w.columns, w.columns}, storage, packing};
  }

  Operand pack_unquantized(const OwnedTensor& weight) const override { return in_fp32_.pack(weight); }

  void multiply(const Product& p) const override {
    if (p.b.type != DType::int32) return in_fp32_.multiply(p);
    p.check_shapes();
    if (p.c.size() == 0) return;
    const Packing& packing = *static_cast<const Packing*>(p.b_packing);
    const Index padding = round_up(p.a.rows, tiling_.row_multiple) - p.a.rows;
    Scratch<std::uint32_t> integers(p.a.rows + padding, words_for(p.depth()));
    zero(integers.view().row_range(p.a.rows, padding));
    std::vector<float> scales(p.a.rows);
    run_workers(threads_, divide_up(p.a.rows, rows_per_task), [&] {
      return [&, quantizer = Quantizer(packing.factors)](Index task) mutable {
        const Index end = std::min(p.a.rows, (task + 1) * rows_per_task);
        for (Index row = task * rows_per_task; row < end; ++row)
          scales[row] = quantizer.activations(p.a.row<float>(row), integers[row]);
      };
    });

    const Index step = kernel_->rows_at_once();
    for_tiles<std::int32_t>(threads_, p.c, tiling_, [&](const Tile& tile, Tensor sums) {
      for (Index top = tile.top; top < tile.top + tile.rows; top += step) {
        const Index rows = std::min(step, tile.top + tile.rows - top);
        prefetch(p.c.row_range(top, std::min<Index>(rows, block_rows)).column_range(tile.left, tile.columns));
        kernel_->multiply(integers.view().row_range(top, rows), packing.strip(p.b.data, tile.strip), sums);
        finish_tile<QuickMath>(
            p, {top, rows, tile.strip, tile.left, tile.columns},
            [sums, of_rows = &scales[top], of_columns = &packing.scales[tile.left]](Index row, Lanes at) {
              SignedWords sum;
              std::memcpy(&sum, sums.row<std::int32_t>(row) + at.first, sizeof sum);
              return std::bit_cast<Vector<float>>(__builtin_convertvector(sum, Floats)) *
                     (load_vector(of_columns + at.first) * Vector<float>(of_rows[row]));
            });
      }
    });
  }

 private:
  using Floats = float __attribute__((vector_size(sizeof(Words))));

  struct Packing {
    ChannelFactors factors;
    std::vector<float> scales;  ///< Padded to whole strips.
    Index strip_bytes;

    void* strip(void* storage, Index index) const {
      return static_cast<std::byte*>(storage) + index * strip_bytes;
    }
  };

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
