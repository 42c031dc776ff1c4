// Integer products on oneDNN, for processors with VNNI or AMX. Each tile is one single-threaded call. Tiles
// have only a few shapes, so a new batch size needs no new primitive.
#pragma once

#ifdef LEGERE_WITH_ONEDNN

#include <map>
#include <mutex>
#include <numeric>
#include <string>
#include <utility>

#include "legere/backend/cpu/integer_kernel.hpp"
#include "legere/backend/cpu/onednn.hpp"

namespace legere::cpu {

/// A strip holds 128 times the sum of each column's weights, and then the weights in oneDNN's layout.
class OnednnIntegerKernel final : public IntegerKernel {
 public:
  static bool suits_processor() {
    return onednn::processor_has(dnnl::cpu_isa::avx512_core_vnni) ||
           onednn::processor_has(dnnl::cpu_isa::avx2_vnni);
  }

  std::string description() const override {
    return onednn::describe(plan_for(most_rows, words_for(768)).shapes);
  }
  Tiling tiling() const override { return {strip_width, row_multiple, most_rows}; }
  Index rows_at_once() const override { return most_rows; }

  Index strip_bytes(Index words) const override {
    return strip_width * 4 + round_up(static_cast<Index>(layout_for(words).get_size()), 64);
  }

  void pack_strip(Tensor weights, void* strip) const override {
    auto* excess = static_cast<std::int32_t*>(strip);
    const Index depth = 4 * weights.columns;
    for (Index column = 0; column < strip_width; ++column) {
      const std::int8_t* own = static_cast<const std::int8_t*>(weights.data) + column * depth;
      std::int32_t sum = 0;
#pragma omp simd reduction(+ : sum)
      for (Index i = 0; i < depth; ++i) sum += own[i];
      excess[column] = 128 * sum;
    }
    onednn::on_threads(1, [&] {
      onednn::reorder({Layout({depth, strip_width}, Type::s8, Tag::ba), engine_, weights.data},
                      {layout_for(weights.columns), engine_, excess + strip_width});
    });
  }

  void multiply(const Tensor& activations, const void* strip, const Tensor& sums,
                const Tensor& /*upcoming*/) const override {
    auto* excess = static_cast<std::int32_t*>(const_cast<void*>(strip));
    const Plan& plan = plan_for(round_up(activations.rows, row_multiple), activations.columns);
    onednn::on_threads(1, [&] {
      const Buffer scratchpad = allocate(static_cast<Index>(plan.scratchpad.get_size()));
      dnnl::stream stream(engine_);
      plan.primitive.execute(stream, {{DNNL_ARG_SRC, {plan.a, engine_, activations.data}},
                                      {DNNL_ARG_WEIGHTS, {plan.b, engine_, excess + strip_width}},
                                      {DNNL_ARG_DST, {plan.c, engine_, sums.data}},
                                      {DNNL_ARG_SCRATCHPAD, {plan.scratchpad, engine_, scratchpad.get()}}});
      stream.wait();
    });
    // oneDNN's own zero points and biases pass through fp32, which would round large sums.
    for (Index row = 0; row < activations.rows; ++row) {
      auto* own = sums.row<std::int32_t>(row);
#pragma omp simd
      for (Index column = 0; column < strip_width; ++column) own[column] -= excess[column];
    }
  }

 private:
  using Layout = dnnl::memory::desc;
  using Type = dnnl::memory::data_type;
  using Tag = dnnl::memory::format_tag;
  static constexpr Index strip_width = 128;
  static constexpr Index row_multiple = 32;
  static constexpr Index most_rows = 256;

  struct Plan {
    dnnl::matmul::primitive_desc shapes;
    Layout a, b, c, scratchpad;
    dnnl::matmul primitive;
  };

  /// oneDNN chooses it for the tallest tile, and the others follow.
  const Layout& layout_for(Index words) const { return plan_for(most_rows, words).b; }

  const Plan& plan_for(Index rows, Index words) const {
    const std::scoped_lock lock(mutex_);
    if (const auto found = plans_.find({rows, words}); found != plans_.end()) return found->second;
    return plans_[{rows, words}] = onednn::on_threads(1, [&]() -> Plan {
             dnnl::primitive_attr attributes;
             attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
             const Layout a({rows, 4 * words}, Type::u8, Tag::ab);
             const Layout b =
                 rows == most_rows ? Layout({4 * words, strip_width}, Type::s8, Tag::any) : layout_for(words);
             const Layout c({rows, strip_width}, Type::s32, Tag::ab);
             const dnnl::matmul::primitive_desc shapes(engine_, a, b, c, attributes);
             return {shapes, a, shapes.weights_desc(), c, shapes.scratchpad_desc(), dnnl::matmul(shapes)};
           });
  }

  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  mutable std::recursive_mutex mutex_;
  mutable std::map<std::pair<Index, Index>, Plan> plans_;
};

}  // namespace legere::cpu

#endif
