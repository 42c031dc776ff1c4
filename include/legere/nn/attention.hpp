// Multi-head attention with its four projections. Queries may be fewer rows than keys and values.
//
//     y = Output(dropout(softmax(Query(queries) Key(x)ᵀ / sqrt(hidden / heads))) Value(x))
#pragma once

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
  };

  Attention(ParameterTable& table, const Shape& shape, const std::string& stem, const BlockNames& names,
            std::optional<double> dropout)
      : hidden_(shape.hidden),
        heads_(shape.heads),
        dropout_(dropout),
        query_(table, {stem + names.query}, hidden_, hidden_),
        key_value_(table, {stem + names.key, stem + names.value}, hidden_, 2 * hidden_),
        output_(table, {stem + names.attention_output}, hidden_, hidden_) {}

  Rows forward(Pass& pass, Rows queries, Rows x, Cache& cache) const {
    const Tensor q = query_.forward(pass, queries, cache.query).values;
    const Tensor kv = key_value_.forward(pass, x, cache.key_value).values;
    cache.mixing = {.heads = heads_,
                    .queries = queries.layout->segments,
                    .keys = x.layout->segments,
                    .q = q,
                    .k = kv.column_range(0, hidden_),
                    .v = kv.column_range(hidden_, hidden_),
                    .dropout = dropout_ ? pass.next_dropout(*dropout_, *queries.layout) : DropoutMask{},
                    .log_sums = pass.keeps() ? pass.precise(heads_, q.rows) : Tensor{},
                    .y = pass.like(q)};
    pass.device().attention(cache.mixing);
    return output_.forward(pass, {cache.mixing.y, queries.layout}, cache.output);
  }

  /// Adds to the gradients of the two inputs, which may be one tensor.
  void backward(Pass& pass, Tensor d_y, const Cache& cache, Tensor d_queries, Tensor d_x) const {
    const Tensor d_q = pass.like(cache.query.y);
    const Tensor d_kv = pass.like(cache.key_value.y);
    pass.device().attention_backward(cache.mixing, {.y = output_.backward(pass, d_y, cache.output),
                                                    .q = d_q,
                                                    .k = d_kv.column_range(0, hidden_),
                                                    .v = d_kv.column_range(hidden_, hidden_)});
    query_.backward(pass, d_q, cache.query, d_queries);
    key_value_.backward(pass, d_kv, cache.key_value, d_x);
  }

 private:
  Index hidden_;
  Index heads_;
  std::optional<double> dropout_;
  Linear query_, key_value_, output_;
};

}  // namespace legere::nn
