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

#include "legere/backend/cpu/panel_multiplier.hpp"
#include "legere/backend/cpu/quantizer.hpp"
#include "legere/backend/cpu/strip_kernel.hpp"

namespace legere::cpu {

class Int8Multiplier final : public Multiplier {
 public:
  Int8Multiplier(int threads, std::unique_ptr<const StripKernel> kernel)
      : threads_(threads), kernel_(std::move(kernel)), tiling_(kernel_->tiling()), in_fp32_(threads) {}

  std::string description() const override { return "int8: " + kernel_->description(); }

  Operand pack(const OwnedTensor& weight) const override {
    const Tensor& w = weight.view;
    const auto packing = std::make_shared<const Packing>(
        packed({w}, ChannelFactors::balancing(column_squares(w)), SpareMatrices(allocate)));
    return {.matrix = {packing->strips.view.data, DType::int32, w.rows, w.columns, w.columns},
            .packing = packing,
            .quantized = true};
  }

  Operand pack_unquantized(const OwnedTensor& weight) const override { return in_fp32_.pack(weight); }

  bool nests() const override { return true; }

  void multiply(const Product& p) const override {
    if (!p.quantized) return in_fp32_.multiply(p);
    p.check_shapes();
    if (p.c.size() == 0) return;
    if (p.b_packing != nullptr) return multiply(p, *static_cast<const Packing*>(p.b_packing));
    if (p.transpose_b)
      return multiply(p, packed(p.right(), ChannelFactors::balancing(column_squares(p.b)), right_sides_));
    // Gradients gain nothing from balancing. A long sum goes in parts, which fit the cache and have finer
    // scales.
    for_parts(p, 2048, [&](const Product& part) {
      multiply(part, packed(part.right(), ChannelFactors::signs(part.depth()), right_sides_));
    });
  }

 private:
  /// The b of a product. Its vectors are padded to whole strips.
  struct Packing {
    ChannelFactors factors;
    OwnedTensor strips;
    AlignedVector<float> scales{};
    AlignedVector<std::int32_t> excess{};  ///< The kernel's sums where every activation is zero.
  };

  Packing packed(const Lines& b, ChannelFactors factors, const SpareMatrices& room) const {
    const Index words = words_for(b.length());
    const Index width = tiling_.strip_width;
    Packing packing{std::move(factors), strips_for(*kernel_, b.count(), words, room)};
    const Tensor strips = packing.strips.view;
    packing.scales.resize(strips.rows * width);
    packing.excess.resize(strips.rows * width);
    Scratch<std::uint32_t> zeros(kernel_->padded_rows(1), words);
    std::fill_n(zeros[0], zeros.view().size(), zero_activations);
    run_workers(threads_, strips.rows, [&] {
      return [&, quantizer = Quantizer(packing.factors), reader = LineReader(b),
              integers = Scratch<std::uint32_t>(width, words),
              sums = Scratch<std::int32_t>(zeros.view().rows, width)](Index strip) mutable {
        const Index count = std::min(width, b.count() - strip * width);
        if (count < width) zero(integers.view());
        reader.read(strip * width, count, [&](Index line, Tensor values) {
          quantizer.weights(values, integers.view().row_range(line % width, values.rows),
                            &packing.scales[line]);
        });
        kernel_->pack_strip(integers.view(), strips.row_range(strip, 1));
        kernel_->multiply(zeros.view().row_range(0, 1), strips.row_range(strip, 1), sums.view(), {});
        std::copy_n(sums[0], width, &packing.excess[strip * width]);
      };
    });
    return packing;
  }

  void multiply(const Product& p, const Packing& b) const {
    const Lines a = p.left();
    const Index padding = kernel_->padded_rows(a.count()) - a.count();
    const OwnedTensor integers = left_sides_.borrow(DType::int32, a.count() + padding, words_for(a.length()));
    zero(integers.view.row_range(a.count(), padding));
    std::vector<float> scales(a.count());
    run_workers(threads_, divide_up(a.count(), rows_per_task), [&] {
      return [&, quantizer = Quantizer(b.factors), reader = LineReader(a)](Index task) mutable {
        const Index first = task * rows_per_task;
        reader.read(first, std::min(rows_per_task, a.count() - first), [&](Index line, Tensor values) {
          quantizer.activations(values, integers.view.row_range(line, values.rows), &scales[line]);
        });
      };
    });

    multiply_by_strips(
        threads_, *kernel_, integers.view, b.strips.view, p.c, [&](const Tile& tile, Tensor sums) {
          finish_tile<float, QuickMath>(
              p, tile,
              [sums = sums.row<std::int32_t>(0), stride = sums.stride, of_rows = &scales[tile.top],
               of_columns = &b.scales[tile.left], excess = &b.excess[tile.left]](Index row, Lanes at) {
                return to_floats(load_bits<SignedWords>(sums + row * stride + at.first) -
                                 load_bits<SignedWords>(excess + at.first)) *
                       (load_vector(of_columns + at.first) * Vector<float>(of_rows[row]));
              });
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
  std::unique_ptr<const StripKernel> kernel_;
  Tiling tiling_;
  PanelMultiplier in_fp32_;
  SpareMatrices left_sides_{allocate}, right_sides_{allocate};
};

}  // namespace legere::cpu
