// One post-norm transformer block.
//
//     h = LayerNorm(x + dropout(Attention(x)))
//     y = LayerNorm(h + dropout(Down(activation(Up(h)))))
//
// A block that prunes computes only the rows that the head reads. All rows still serve as keys and values.
#pragma once

#include <array>
#include <string>

#include "legere/nn/attention.hpp"
#include "legere/nn/layer_norm.hpp"

namespace legere::nn {

class Block {
 public:
  struct Cache {
    Tensor kept_rows;
    Attention::Cache attention;
    LayerNorm::Cache attention_norm, output_norm;
    Linear::Cache up, down;
  };

  Block(ParameterTable& table, const Architecture& a, const std::string& stem, bool prunes)
      : prunes_(prunes),
        attention_(table, a.shape, stem, a.block, a.attention_dropout),
        attention_norm_(table, stem + a.block.attention_norm, a.shape.hidden, a.norm_epsilon,
                        a.attention_output_dropout),
        up_(table, {stem + a.block.up}, a.shape.hidden, a.shape.feed_forward, a.activation),
        down_(table, {stem + a.block.down}, a.shape.feed_forward, a.shape.hidden),
        output_norm_(table, stem + a.block.output_norm, a.shape.hidden, a.norm_epsilon,
                     a.feed_forward_dropout) {}

  /// Unless the pass keeps its activations, the output overwrites x, and every block reuses the same memory.
  Rows forward(Pass& pass, Rows x, Cache& cache) const {
    const Arena::Scope temporaries(pass.arena(), !pass.keeps());
    cache.kept_rows = prunes_ ? pass.batch().read_rows : Tensor{};
    Rows queries = x;
    if (cache.kept_rows) {
      queries = {pass.activations(cache.kept_rows.columns, x.values.columns), &pass.batch().read};
      pass.device().gather(std::array{Lookup{x.values, cache.kept_rows}}, queries.values);
    }
    const Tensor in_place = pass.keeps() ? Tensor{} : queries.values;
    Rows h;
    {
      const Arena::Scope attention_temporaries(pass.arena(), !pass.keeps());
      const Rows attended = attention_.forward(pass, queries, x, cache.attention,
                                               cache.kept_rows ? pass.batch().read_keys : pass.batch().keys);
      h = attention_norm_.forward(pass, attended, cache.attention_norm, queries.values, in_place);
    }
    const Rows fed = down_.forward(pass, up_.forward(pass, h, cache.up), cache.down);
    return output_norm_.forward(pass, fed, cache.output_norm, h.values,
                                pass.keeps() ? Tensor{} : x.values.row_range(0, h.values.rows));
  }

  /// `gradient` follows the residual path, and each branch adds to it within its last product.
  Tensor backward(Pass& pass, Tensor gradient, const Cache& cache) const {
    Tensor d_x = gradient;
    if (cache.kept_rows) {
      d_x = pass.like(cache.attention.key_value.x);
      pass.device().zero(d_x);
    }
    const Arena::Scope temporaries(pass.arena());
    const Tensor d_fed = output_norm_.backward(pass, gradient, cache.output_norm);
    up_.backward(pass, down_.backward(pass, d_fed, cache.down), cache.up, gradient);
    const Tensor d_attended = attention_norm_.backward(pass, gradient, cache.attention_norm);
    attention_.backward(pass, d_attended, cache.attention, gradient, d_x);
    if (cache.kept_rows) pass.device().scatter_add(gradient, {d_x, cache.kept_rows});
    return d_x;
  }

 private:
  bool prunes_;
  Attention attention_;
  LayerNorm attention_norm_;
  Linear up_, down_;
  LayerNorm output_norm_;
};

}  // namespace legere::nn
