// Strips on oneDNN, for the instructions that we have no kernel for: AMX, and VNNI without AVX-512. Each tile
// is one single-threaded call. Tiles have only a few shapes, because a primitive takes a millisecond to make
// and 100 KB to keep.
#pragma once

#ifdef LEGERE_WITH_ONEDNN

#include <map>
#include <mutex>
#include <oneapi/dnnl/dnnl.hpp>
#include <string>
#include <type_traits>
#include <utility>

#include "legere/backend/cpu/strip_kernel.hpp"

namespace legere::cpu {

class OnednnKernel final : public StripKernel {
 public:
  explicit OnednnKernel(Elements elements) : in_bytes_(elements == Elements::int8) {}

  /// Only for x86.
  static bool processor_has(dnnl::cpu_isa instructions) {
    // These instruction sets are bit masks that include the sets which they extend.
    const auto wanted = static_cast<unsigned>(instructions);
    return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & wanted) == wanted;
  }

  std::string description() const override {
    return concat("oneDNN ", dnnl::version()->major, ".", dnnl::version()->minor, ", ",
                  plan_for(most_rows, 16 * word_multiple).shapes.impl_info_str());
  }
  Tiling tiling() const override { return {strip_width, row_multiple, most_rows}; }
  Index rows_at_once() const override { return most_rows; }
  Index padded_rows(Index rows) const override { return round_up(rows, row_multiple); }

  void multiply(const Tensor& a, const Tensor& strip, const Tensor& sums,
                const Tensor& /*upcoming*/) const override {
    const Plan& plan = plan_for(padded_rows(a.rows), a.columns);
    guarded([&] {
      // A scratchpad of the caller's own lets several threads run one primitive at once.
      const Buffer scratchpad = allocate(static_cast<Index>(plan.scratchpad.get_size()));
      dnnl::stream stream(engine_);
      plan.primitive.execute(stream, {{DNNL_ARG_SRC, {plan.a, engine_, a.data}},
                                      {DNNL_ARG_WEIGHTS, {plan.b, engine_, strip.data}},
                                      {DNNL_ARG_DST, {plan.c, engine_, sums.data}},
                                      {DNNL_ARG_SCRATCHPAD, {plan.scratchpad, engine_, scratchpad.get()}}});
      stream.wait();
    });
  }

 private:
  using Layout = dnnl::memory::desc;
  using Type = dnnl::memory::data_type;
  using Tag = dnnl::memory::format_tag;
  static constexpr Index strip_width = 2 * panel_columns;
  static constexpr Index row_multiple = 32;
  static constexpr Index most_rows = 256;

  struct Plan {
    dnnl::matmul::primitive_desc shapes;
    Layout a, b, c, scratchpad;
    dnnl::matmul primitive;
  };

  /// On this thread alone, and with our errors.
  template <class Body>
  static std::invoke_result_t<Body> guarded(const Body& body) {
    const ThreadCount alone(1);
    try {
      return body();
    } catch (const dnnl::error& error) {
      fail("oneDNN: ", error.what());
    }
  }

  Plan make_plan(Index rows, Index words) const {
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    const Index depth = words * (in_bytes_ ? 4 : 2);
    const Layout a({rows, depth}, in_bytes_ ? Type::u8 : Type::bf16, Tag::ab);
    // These two tags are our panels.
    const Layout b({depth, strip_width}, in_bytes_ ? Type::s8 : Type::bf16,
                   in_bytes_ ? Tag::BA16a64b4a : Tag::BA16a64b2a);
    const Layout c({rows, strip_width}, in_bytes_ ? Type::s32 : Type::f32, Tag::ab);
    const dnnl::matmul::primitive_desc shapes(engine_, a, b, c, attributes);
    return {shapes, a, b, c, shapes.scratchpad_desc(), dnnl::matmul(shapes)};
  }

  const Plan& plan_for(Index rows, Index words) const {
    const std::scoped_lock lock(mutex_);
    if (const auto found = plans_.find({rows, words}); found != plans_.end()) return found->second;
    return plans_[{rows, words}] = guarded([&] { return make_plan(rows, words); });
  }

  bool in_bytes_;
  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  mutable std::mutex mutex_;
  mutable std::map<std::pair<Index, Index>, Plan> plans_;
};

}  // namespace legere::cpu

#endif
