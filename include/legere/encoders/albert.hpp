// ALBERT (Lan et al. 2020): narrow embeddings, and the same few blocks applied again and again.
#pragma once

#include "legere/encoders/family.hpp"

namespace legere {
namespace family {

struct Albert {
  static constexpr Traits traits{.model_type = "albert",
                                 .class_prefix = "Albert",
                                 .usual = {12, 4096, 64, 16384, 128, 30000, 512, 2},
                                 .projection = Projection::always,
                                 .shares_blocks = true};

  static nn::Architecture describe(const Config& config) {
    nn::Architecture a = describe_like_bert(config, traits, "gelu_new", 0);
    a.projection = "encoder.embedding_hidden_mapping_in";
    a.feed_forward_dropout.reset();

    // Each layer runs all the blocks of its group. Released models have one group of one block.
    const Index groups = config.size("num_hidden_groups", 1, 1, a.shape.layers);
    const Index blocks_in_group = config.size("inner_group_num", 1, 1, most_blocks / a.shape.layers);
    a.block_stems.clear();
    for (Index layer = 0; layer < a.shape.layers; ++layer) {
      const Index group = layer * groups / a.shape.layers;
      const auto stems =
          numbered(concat("encoder.albert_layer_groups.", group, ".albert_layers."), blocks_in_group);
      a.block_stems.append_range(stems);
    }
    a.block = {.query = "attention.query",
               .key = "attention.key",
               .value = "attention.value",
               .attention_output = "attention.dense",
               .attention_norm = "attention.LayerNorm",
               .up = "ffn",
               .down = "ffn_output",
               .output_norm = "full_layer_layer_norm"};
    a.masked_lm = {.dense = "predictions.dense",
                   .norm = "predictions.LayerNorm",
                   .decoder = "predictions.decoder",
                   .bias = "predictions.bias",
                   .activation = a.activation};
    return a;
  }
};

}  // namespace family

template <Shape S = Shape{}>
struct Albert : family::Sized<family::Albert, S> {};

}  // namespace legere
