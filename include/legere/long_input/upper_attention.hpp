// Upper attention (Wang et al. 2021, section 3.2): one layer of self-attention, without residual, over the
// blank's hidden states in the k windows of a passage. The head reads the mean of its k outputs.
//
//     H_fuse = mean(A(H_1, ..., H_k))          (5)          [k, hidden] -> [1, hidden], for each row read
//
// It starts with W_Q = 0 and W_V = W_O = I, which is exactly the mean of the H_i. Random values would feed a
// pretrained head noise.
#pragma once

#include <array>

#include "legere/long_input/long_input.hpp"

namespace legere {
namespace nn {

class AttentionAcrossWindows {
 public:
  using Cache = Attention::Cache;

  AttentionAcrossWindows(ParameterTable& table, const Shape& shape)
      : attention_(table, shape, "upper_attention.", {"query", "key", "value", "output"}, std::nullopt) {
    table.set_start("upper_attention.query.weight", Start::zero);
    table.set_start("upper_attention.value.weight", Start::identity);
    table.set_start("upper_attention.output.weight", Start::identity);
  }

  Rows forward(Pass& pass, Rows x, Cache& cache) const {
    const Batch& batch = pass.batch();
    const Rows across{pass.like(x.values), &batch.across};
    pass.device().gather(std::array{Lookup{x.values, batch.across_rows}}, across.values);
    const Rows attended = attention_.forward(pass, across, across, cache);
    const Tensor y = pass.activations(batch.across.segments.count(), x.values.columns);
    pass.device().mean_rows(attended.values, batch.across.segments, y);
    return {y, &batch.fused};
  }

  Tensor backward(Pass& pass, Tensor d_y, const Cache& cache) const {
    const Batch& batch = pass.batch();
    const Tensor d_attended = pass.like(cache.output.y);
    const Tensor d_across = pass.like(d_attended);
    const Tensor d_x = pass.like(d_attended);
    pass.device().zero(d_across);
    pass.device().zero(d_x);
    pass.device().mean_rows_backward(d_y, batch.across.segments, d_attended);
    attention_.backward(pass, d_attended, cache, d_across, d_across);
    pass.device().scatter_add(d_across, {d_x, batch.across_rows});
    return d_x;
  }

 private:
  Attention attention_;
};

}  // namespace nn

struct UpperAttention {
  std::optional<int> max_length{};
  std::optional<int> overlap{};

  static constexpr std::string_view name = "upper-attention";
  static constexpr Task only = Task::cloze;

  static std::vector<TokenRange> windows(const Passage& passage) { return covering_windows(passage); }

  static nn::Chain fusion(nn::ParameterTable& table, const nn::Architecture& a) {
    return nn::Chain().add(nn::AttentionAcrossWindows(table, a.shape));
  }
};

}  // namespace legere
