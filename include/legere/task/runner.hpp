// Runs sequences through a model: forward for their logits, and backward for a loss on them.
// A runner owns the activations' memory, so each thread has its own; the model and its values are shared.
//
// Sequences that share one loss, or whose windows are fused, may together exceed the token budget. The
// encoder then takes them in parts, and only the few rows that the head reads are kept. For the gradient,
// each part is encoded a second time. So memory depends on the budget alone.
//
// Prediction on a processor also takes a batch in parts, one for each core at a time. Cores then neither wait
// for each other after every operation, nor read what another has just written.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "legere/nn/model.hpp"
#include "legere/task/batch_logits.hpp"
#include "legere/task/packing.hpp"

namespace legere {

/// How a batch is cut to fit in memory. It changes the result by rounding only.
struct MicroBatching {
  Index token_budget = 0;
  bool recompute = false;  ///< Keep only each block's input for the backward pass.
};

class Runner {
 public:
  /// Receives one Logits for each sequence, each copy of a question, or each set of fused windows.
  using Reader = std::function<void(std::span<const Logits>)>;

  /// One for whole batches, and then one for each lane.
  using Arenas = std::vector<nn::Arena>;

  /// `before_pass` may throw, to stop long work soon. More `lanes` than 1 are for packed weights. `arenas`
  /// may be those of an earlier runner on the device.
  Runner(const Device& device, const nn::Model& model, std::span<const nn::ParameterViews> parameters,
         MicroBatching batching, std::function<void()> before_pass = {}, int lanes = 1,
         std::shared_ptr<Arenas> arenas = std::make_shared<Arenas>())
      : device_(&device),
        model_(&model),
        parameters_(parameters),
        batching_(batching),
        before_pass_(std::move(before_pass)),
        arenas_(std::move(arenas)) {
    arenas_->resize(1 + lanes, nn::Arena(device));
  }

  Index token_budget() const { return batching_.token_budget; }

  /// A sequence's share of the budget: its tokens, unless its logits take more memory than those.
  Index load_of(const Sequence& sequence) const {
    constexpr Index logits_per_token = 512;
    auto rows = static_cast<Index>(sequence.trunk().read.size());
    for (const Strand& copy : sequence.copies) rows += static_cast<Index>(copy.read.size());
    return std::max(std::ssize(sequence.ids), rows * model_->widest_in_head() / logits_per_token);
  }

  /// A forward pass that returns without waiting for the device.
  BatchLogits start(std::span<const Sequence> sequences, const std::optional<nn::Noise>& noise) {
    return run(sequences, noise, nullptr);
  }

  /// `differentiate` fills in the logits' gradients, which then add to those of the parameters.
  void forward_backward(std::span<const Sequence> sequences, const std::optional<nn::Noise>& noise,
                        const Reader& differentiate) {
    run(sequences, noise, &differentiate);
  }

 private:
  using Part = std::span<const Sequence>;
  static constexpr Index lane_tokens = 512;

  /// Sequences on the device, and a pass over them. Their activations last as long as it does.
  struct Loaded {
    Loaded(const Runner& runner, nn::Arena& arena, Part sequences, PackedBatch::For parts, bool backward,
           const std::optional<nn::Noise>& noise)
        : memory(arena),
          packed(sequences, *runner.model_, parts),
          batch(packed.upload(*runner.device_, arena)),
          pass(*runner.device_, runner.parameters_, arena, batch, runner.keep(backward), noise) {}

    nn::Arena::Scope memory;
    PackedBatch packed;
    nn::Batch batch;
    nn::Pass pass;
    nn::Model::EncoderCache cache;
  };

  nn::Keep keep(bool backward) const {
    return !backward ? nn::Keep::nothing : batching_.recompute ? nn::Keep::block_inputs : nn::Keep::all;
  }

  static std::vector<Part> split(Part sequences, Index budget) {
    std::vector<Part> parts;
    while (!sequences.empty()) {
      std::size_t count = 1;
      for (Index tokens = std::ssize(sequences[0].ids); count < sequences.size(); ++count) {
        tokens += std::ssize(sequences[count].ids);
        if (tokens > budget) break;
      }
      parts.push_back(sequences.first(count));
      sequences = sequences.subspan(count);
    }
    return parts;
  }

  /// Encodes each part, and calls `use` with it, its states, and the rows of `all` that correspond to them.
  template <class Use>
  void encode_each(std::span<const Part> parts, bool backward, const std::optional<nn::Noise>& noise,
                   Tensor all, const Use& use) {
    Index first = 0;
    for (const Part sequences : parts) {
      if (before_pass_) before_pass_();
      Loaded part(*this, arenas_->front(), sequences, PackedBatch::For::encoder, backward, noise);
      const Tensor states = model_->encode(part.pass, part.cache).values;
      use(part, states, all.row_range(first, states.rows));
      first += states.rows;
    }
  }

  /// Not if that would leave a lane empty, or let the lanes together hold far more than the budget.
  bool suits_lanes(Part sequences) const {
    const Index lanes = std::ssize(*arenas_) - 1;
    const auto fits = [&](const Sequence& one) { return std::ssize(one.ids) * lanes <= 2 * token_budget(); };
    return lanes > 1 && std::ranges::all_of(sequences, fits) &&
           std::ssize(split(sequences, lane_tokens)) >= lanes;
  }

  /// Fills `all` with the states of the parts.
  void encode_in_lanes(std::span<const Part> parts, Tensor all) {
    Index first = 0;
    for (const Part part : parts) {
      if (before_pass_) before_pass_();
      const std::vector<Part> pieces = split(part, lane_tokens);
      std::vector<Tensor> places;
      for (const Part piece : pieces) {
        places.push_back(
            all.row_range(first, PackedBatch(piece, *model_, PackedBatch::For::encoder).read_count()));
        first += places.back().rows;
      }
      device_->side_by_side(pieces.size(), [&](std::size_t i, int lane) {
        Loaded piece(*this, (*arenas_)[1 + lane], pieces[i], PackedBatch::For::encoder, false, {});
        device_->copy(model_->encode(piece.pass, piece.cache).values, places[i]);
      });
    }
  }

  BatchLogits run(Part sequences, const std::optional<nn::Noise>& noise, const Reader* differentiate) {
    const std::vector<Part> parts = split(sequences, token_budget());
    const bool in_lanes = !noise && differentiate == nullptr && suits_lanes(sequences);
    const bool at_once = parts.size() == 1 && !in_lanes;
    if (at_once && before_pass_) before_pass_();
    Loaded whole(*this, arenas_->front(), sequences, at_once ? PackedBatch::For::both : PackedBatch::For::top,
                 differentiate != nullptr, noise);
    nn::Pass& pass = whole.pass;

    nn::Rows states;
    if (at_once) {
      states = model_->encode(pass, whole.cache);
    } else {
      states = {pass.activations(whole.packed.read_count(), model_->architecture().shape.hidden),
                &whole.batch.read};
      if (in_lanes) {
        encode_in_lanes(parts, states.values);
      } else {
        encode_each(parts, false, noise, states.values, [&](const Loaded& part, Tensor found, Tensor place) {
          device_->copy(found, place);
          pass.go_to_site(part.pass.site());
        });
      }
    }
    nn::Chain::Cache top;
    const nn::Rows output = model_->top().forward(pass, states, top);
    BatchLogits logits(*device_, output.values, whole.packed.offsets_of(output, whole.batch));
    if (differentiate == nullptr) return logits;

    logits.fetch();
    (*differentiate)(logits.by_sequence(true));
    const Tensor d_logits = pass.like(output.values);
    device_->upload(host_tensor(logits.gradient()).reshaped(d_logits.rows, d_logits.columns), d_logits);
    const Tensor d_states = model_->top().backward(pass, d_logits, top);
    if (at_once) {
      model_->encode_backward(pass, d_states, whole.cache);
    } else {
      encode_each(parts, true, noise, d_states, [&](Loaded& part, Tensor, Tensor d_own) {
        model_->encode_backward(part.pass, d_own, part.cache);
      });
    }
    return logits;
  }

  const Device* device_;
  const nn::Model* model_;
  std::span<const nn::ParameterViews> parameters_;
  MicroBatching batching_;
  std::function<void()> before_pass_;
  std::shared_ptr<Arenas> arenas_;
};

}  // namespace legere
