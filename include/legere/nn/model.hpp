// The whole network: the encoder (embedding and blocks), and on top of it a head. It describes the
// computation and holds no values, so one model serves prediction and training, on any device.
#pragma once

#include <algorithm>
#include <functional>
#include <utility>

#include "legere/nn/block.hpp"
#include "legere/nn/chain.hpp"
#include "legere/nn/embedding.hpp"
#include "legere/nn/recomputed.hpp"

namespace legere::nn {

using HeadBuilder = std::function<Chain(ParameterTable&, const Architecture&)>;

class Model {
 public:
  struct EncoderCache {
    Embedding::Cache embedding;
    Chain::Cache blocks;
  };

  /// With `build_fusion`, its layers join the windows of one passage before the head reads them.
  Model(Architecture architecture, const HeadBuilder& build_head, const HeadBuilder& build_fusion = {})
      : architecture_(std::move(architecture)), embedding_(table_, architecture_), fuses_(build_fusion) {
    const auto& stems = architecture_.block_stems;
    for (std::size_t i = 0; i < stems.size(); ++i) {
      blocks_.add(Recomputed<Block>{
          Block(table_, architecture_, architecture_.in_encoder(stems[i]), i + 1 == stems.size())});
    }
    table_.begin_head();
    // Declared first, so that one seed draws the same new head with a fusion and without.
    const Chain head = build_head(table_, architecture_);
    if (fuses_) top_.add(build_fusion(table_, architecture_));
    top_.add(head);
    for (const Parameter& parameter : table_) {
      if (parameter.multiplied && (parameter.in_head || parameter.role == Role::table))
        widest_in_head_ = std::max(widest_in_head_, parameter.rows);
    }
  }

  const Architecture& architecture() const { return architecture_; }
  const ParameterTable& table() const { return table_; }
  bool fuses() const { return fuses_; }
  /// The most outputs of a layer of the head: the vocabulary, if it decodes.
  Index widest_in_head() const { return widest_in_head_; }

  /// The hidden states of the rows that the head reads.
  Rows encode(Pass& pass, EncoderCache& cache) const {
    return blocks_.forward(pass, embedding_.forward(pass, cache.embedding), cache.blocks);
  }

  void encode_backward(Pass& pass, Tensor d_states, const EncoderCache& cache) const {
    embedding_.backward(pass, blocks_.backward(pass, d_states, cache.blocks), cache.embedding);
  }

  /// From those states to the logits: a row for each, or for each sequence if the head pools.
  const Chain& top() const { return top_; }

 private:
  Architecture architecture_;
  ParameterTable table_;
  Embedding embedding_;
  bool fuses_;
  Chain blocks_, top_;
  Index widest_in_head_ = 0;
};

}  // namespace legere::nn
