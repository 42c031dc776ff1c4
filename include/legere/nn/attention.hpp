// Multi-head attention with its four projections. Queries may be fewer rows than keys and values.
//
//     y = Output(dropout(softmax(Query(queries) Key(x)ᵀ / sqrt(hidden / heads))) Value(x))
#pragma once

#include <array>
#include <optional>
#include <string>

#include "legere/nn/architecture.hpp"
#include "legere/nn/linear.hpp"

namespace legere::nn {

class Attention {
 public:
  struct Cache {
    Linear::Cache query, key_value, output;
    AttentionArguments mixing;
    Tensor key_rows;
  };

  Attention(ParameterTable& table, const Shape& shape, const std::string& stem, const BlockNames& names,
            std::optional<double> dropout)
      : hidden_(shape.hidden),
        heads_(shape.heads),
        dropout_(dropout),
        query_(table, {stem + names.query}, hidden_, hidden_),
        key_value_(table, {stem + names.key, stem + names.value}, hidden_, 2 * hidden_),
        output_(table, {stem + names.attention_output}, hidden_, hidden_) {}

  /// Without `keys`, each segment of the queries attends to its segment of x.
  Rows forward(Pass& pass, Rows queries, Rows x, Cache& cache, const KeyRows& keys = {}) const {
    const Tensor q = query_.forward(pass, queries, cache.query).values;
    key_value_.forward(pass, x, cache.key_value);
    cache.key_rows = keys.rows;
    cache.mixing = {.heads = heads_,
                    .queries = queries.layout->segments,
                    .keys = keys.rows ? keys.segments : x.layout->segments,
                    .q = q,
                    .dropout = dropout_ ? pass.next_dropout(*dropout_, *queries.layout) : DropoutMask{},
                    .log_sums = pass.keeps() ? pass.precise(heads_, q.rows) : Tensor{},
                    .y = pass.like(q),
                    .quantized = cache.query.weight->quantized};
    {
      const Arena::Scope gathered(pass.arena());
      pass.device().attention(with_keys(pass, cache));
    }
    return output_.forward(pass, {cache.mixing.y, queries.layout}, cache.output);
  }

  /// Adds to the gradients of the two inputs, which may be one tensor.
  void backward(Pass& pass, Tensor d_y, const Cache& cache, Tensor d_queries, Tensor d_x) const {
    const Tensor d_q = pass.like(cache.query.y);
    const Tensor d_kv = pass.like(cache.key_value.y);
    const Tensor d_mixed = output_.backward(pass, d_y, cache.output);
    const Tensor d_keys = cache.key_rows ? pass.activations(cache.key_rows.columns, d_kv.columns) : d_kv;
    pass.device().attention_backward(with_keys(pass, cache), {.y = d_mixed,
                                                              .q = d_q,
                                                              .k = d_keys.column_range(0, hidden_),
                                                              .v = d_keys.column_range(hidden_, hidden_)});
    if (cache.key_rows) {
      pass.device().zero(d_kv);
      pass.device().scatter_add(d_keys, {d_kv, cache.key_rows});
    }
    query_.backward(pass, d_q, cache.query, d_queries);
    key_value_.backward(pass, d_kv, cache.key_value, d_x);
  }

 private:
  /// Gathered keys and values are several times the tokens, so the backward pass gathers them again.
  AttentionArguments with_keys(Pass& pass, const Cache& cache) const {
    Tensor kv = cache.key_value.y;
    if (cache.key_rows) {
      kv = pass.activations(cache.key_rows.columns, kv.columns);
      pass.device().gather(std::array{Lookup{cache.key_value.y, cache.key_rows}}, kv);
    }
    AttentionArguments arguments = cache.mixing;
    arguments.k = kv.column_range(0, hidden_);
    arguments.v = kv.column_range(hidden_, hidden_);
    return arguments;
  }

  Index hidden_;
  Index heads_;
  std::optional<double> dropout_;
  Linear query_, key_value_, output_;
};

}  // namespace legere::nn
