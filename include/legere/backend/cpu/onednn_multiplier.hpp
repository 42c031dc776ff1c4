// Products on oneDNN, with weights packed once and the bias and activation fused.
#pragma once

#ifdef LEGERE_WITH_ONEDNN

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "legere/backend/cpu/memory.hpp"
#include "legere/backend/cpu/onednn.hpp"
#include "legere/backend/cpu/product.hpp"

namespace legere::cpu {

class OnednnMultiplier final : public Multiplier {
 public:
  /// `type` is fp32 or bf16.
  OnednnMultiplier(DType type, int threads) : type_(type), threads_(threads) {}

  /// Whether the processor has bf16 dot products. Plain AVX-512 only emulates them, slower than fp32.
  static bool has_native_bf16() { return onednn::processor_has(dnnl::cpu_isa::avx512_core_bf16); }

  std::string description() const override { return onednn::describe(typical_product(768, 768)); }

  Operand pack(const OwnedTensor& weight) const override {
    return onednn::on_threads(threads_, [&]() -> Operand {
      const Tensor& w = weight.view;
      const auto layout = std::make_shared<const Layout>(typical_product(w.rows, w.columns).weights_desc());
      const Buffer storage = allocate(static_cast<Index>(layout->get_size()));
      const OwnedTensor rounded = converted(weight, type_);
      onednn::reorder({describe(rounded.view, true), engine_, rounded.view.data},
                      {*layout, engine_, storage.get()});
      return {{storage.get(), type_, w.rows, w.columns, w.columns}, storage, layout};
    });
  }

  void multiply(const Product& p) const override {
    p.check_shapes();
    if (p.c.size() == 0) return;
    onednn::on_threads(threads_, [&] {
      const std::shared_ptr<const Plan> plan = plan_for(p);
      // A scratchpad of the caller's own lets several threads run one primitive at once.
      const Buffer scratchpad = allocate(static_cast<Index>(plan->scratchpad.get_size()));
      std::unordered_map<int, dnnl::memory> arguments{
          {DNNL_ARG_SRC, {plan->a, engine_, p.a.data}},
          {DNNL_ARG_WEIGHTS, {plan->b, engine_, p.b.data}},
          {DNNL_ARG_DST, {plan->c, engine_, p.c.data}},
          {DNNL_ARG_SCRATCHPAD, {plan->scratchpad, engine_, scratchpad.get()}}};
      if (p.bias) arguments.emplace(DNNL_ARG_BIAS, dnnl::memory(plan->bias, engine_, p.bias.data));
      dnnl::stream stream(engine_);
      plan->primitive.execute(stream, arguments);
      stream.wait();
    });
  }

 private:
  using Layout = dnnl::memory::desc;
  using Key = std::array<Index, 13>;

  struct Plan {
    Layout a, b, c, bias, scratchpad;
    dnnl::matmul primitive;
  };

  static dnnl::memory::data_type data_type(DType type) {
    return type == DType::bf16 ? dnnl::memory::data_type::bf16 : dnnl::memory::data_type::f32;
  }

  static Layout describe(Tensor t, bool transpose) {
    using Sizes = dnnl::memory::dims;
    return transpose ? Layout(Sizes{t.columns, t.rows}, data_type(t.type), Sizes{1, t.stride})
                     : Layout(Sizes{t.rows, t.columns}, data_type(t.type), Sizes{t.stride, 1});
  }

  /// A full batch, with the weights' layout left to oneDNN. Every other row count reuses that layout.
  dnnl::matmul::primitive_desc typical_product(Index outputs, Index inputs) const {
    constexpr Index rows = 1024;
    using Tag = dnnl::memory::format_tag;
    const auto type = data_type(type_);
    return {engine_, Layout({rows, inputs}, type, Tag::ab), Layout({inputs, outputs}, type, Tag::any),
            Layout({rows, outputs}, type, Tag::ab)};
  }

  Plan make_plan(const Product& p) const {
    dnnl::post_ops after;
    if (p.add) after.append_sum();
    if (p.activation == Activation::gelu) after.append_eltwise(dnnl::algorithm::eltwise_gelu_erf, 0, 0);
    if (p.activation == Activation::gelu_tanh) after.append_eltwise(dnnl::algorithm::eltwise_gelu_tanh, 0, 0);
    if (p.activation == Activation::relu) after.append_eltwise(dnnl::algorithm::eltwise_relu, 0, 0);
    dnnl::primitive_attr attributes;
    attributes.set_post_ops(after);
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);

    const Layout a = describe(p.a, p.transpose_a);
    const Layout b =
        p.b_packing != nullptr ? *static_cast<const Layout*>(p.b_packing) : describe(p.b, p.transpose_b);
    const Layout c = describe(p.c, false);
    const Layout bias = p.bias ? describe(p.bias.reshaped(1, p.c.columns), false) : Layout();
    const dnnl::matmul::primitive_desc description(engine_, a, b, bias, c, attributes);
    return {a, b, c, bias, description.scratchpad_desc(), dnnl::matmul(description)};
  }

  /// A plan costs about a millisecond, and every layer of a batch asks for the same few.
  std::shared_ptr<const Plan> plan_for(const Product& p) const {
    const auto code = [](auto value) { return static_cast<Index>(value); };
    const Key key{p.c.rows,
                  p.c.columns,
                  p.depth(),
                  p.a.stride,
                  p.b.stride,
                  p.c.stride,
                  code(p.transpose_a),
                  code(p.transpose_b),
                  code(p.c.type),
                  code(p.add),
                  code(p.activation),
                  code(p.bias.data != nullptr),
                  code(p.b_packing != nullptr)};
    const std::scoped_lock lock(mutex_);
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
    if (plans_.size() >= most_plans) plans_.clear();  // Row counts keep changing; memory must not follow.
    return plans_[key] = std::make_shared<const Plan>(make_plan(p));
  }

  static constexpr std::size_t most_plans = 512;

  DType type_;
  int threads_;
  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  mutable std::mutex mutex_;
  mutable std::map<Key, std::shared_ptr<const Plan>> plans_;
};

}  // namespace legere::cpu

#endif
