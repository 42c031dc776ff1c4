// Runs sequences through a model: forward for their logits, and backward for a loss on them.
// A runner owns the activations' memory, so each thread has its own; the model and its values are shared.
//
// Sequences that share one loss, or whose windows are fused, may together exceed the token budget. The
// encoder then takes them in parts, and only the few rows that the head reads are kept. For the gradient,
// each part is encoded a second time. So memory depends on the budget alone.
#pragma once

#include <functional>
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

  /// `before_pass` may throw, to stop long work soon.
  Runner(const Device& device, const nn::Model& model, std::span<const nn::ParameterViews> parameters,
         MicroBatching batching, std::function<void()> before_pass = {})
      : device_(&device),
        model_(&model),
        parameters_(parameters),
        batching_(batching),
        before_pass_(std::move(before_pass)),
        arena_(device) {}

  Index token_budget() const { return batching_.token_budget; }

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

  /// Sequences on the device, and a pass over them. Their activations last as long as it does.
  struct Loaded {
    Loaded(Runner& runner, Part sequences, PackedBatch::For parts, bool backward,
           const std::optional<nn::Noise>& noise)
        : memory(runner.arena_),
          packed(sequences, *runner.model_, parts),
          batch(packed.upload(*runner.device_, runner.arena_)),
          pass(*runner.device_, runner.parameters_, runner.arena_, batch, runner.keep(backward), noise) {
      if (runner.before_pass_) runner.before_pass_();
    }

    nn::Arena::Scope memory;
    PackedBatch packed;
    nn::Batch batch;
    nn::Pass pass;
    nn::Model::EncoderCache cache;
  };

  nn::Keep keep(bool backward) const {
    return !backward ? nn::Keep::nothing : batching_.recompute ? nn::Keep::block_inputs : nn::Keep::all;
  }

  std::vector<Part> split(Part sequences) const {
    std::vector<Part> parts;
    while (!sequences.empty()) {
      std::size_t count = 1;
      for (Index tokens = std::ssize(sequences[0].ids); count < sequences.size(); ++count) {
        tokens += std::ssize(sequences[count].ids);
        if (tokens > token_budget()) break;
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
      Loaded part(*this, sequences, PackedBatch::For::encoder, backward, noise);
      const Tensor states = model_->encode(part.pass, part.cache).values;
      use(part, states, all.row_range(first, states.rows));
      first += states.rows;
    }
  }

  BatchLogits run(Part sequences, const std::optional<nn::Noise>& noise, const Reader* differentiate) {
    const std::vector<Part> parts = split(sequences);
    const bool at_once = parts.size() == 1;
    Loaded whole(*this, sequences, at_once ? PackedBatch::For::both : PackedBatch::For::top,
                 differentiate != nullptr, noise);
    nn::Pass& pass = whole.pass;

    nn::Rows states;
    if (at_once) {
      states = model_->encode(pass, whole.cache);
    } else {
      states = {pass.activations(whole.packed.read_count(), model_->architecture().shape.hidden),
                &whole.batch.read};
      encode_each(parts, false, noise, states.values, [&](const Loaded& part, Tensor found, Tensor place) {
        device_->copy(found, place);
        pass.go_to_site(part.pass.site());
      });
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
  nn::Arena arena_;
};

}  // namespace legere
