// Choosing the micro-batches that let a run fit in memory, or refusing it before anything is allocated.
#pragma once

#include <algorithm>
#include <iomanip>
#include <limits>
#include <optional>

#include "legere/nn/model.hpp"
#include "legere/task/runner.hpp"

namespace legere {

/// What a run asks of memory, beside its model.
struct MemoryNeeds {
  int weight_copies = 4;  ///< In the master type: values, gradients, two moments, and any others.
  Index longest_sequence = 0;
  Index batch_tokens = 0;  ///< No batch has more.
  Index key_copies = 0;    ///< The most segments that gather one token's keys and values, if any do.
};

/// The activations that a forward and a backward pass over `tokens` tokens take from the arena.
inline Index activation_bytes(const Shape& s, const DeviceInfo& device, Index tokens, bool recompute) {
  const Index element = size_of(device.activation_type);
  // q, k, v, their mixture, two branches and two norms; the feed-forward layer before and after its
  // activation.
  const Index block =
      (8 * s.hidden + 2 * s.feed_forward) * element + (s.heads + 4) * size_of(device.master_type);
  const Index blocks = recompute ? block + s.layers * s.hidden * element : s.layers * block;
  const Index embedding_and_gradients = (4 * s.embedding + 9 * s.hidden + s.feed_forward) * element;
  return tokens * (blocks + embedding_and_gradients);
}

class MemoryPlan {
 public:
  /// `available` is in bytes.
  MemoryPlan(const nn::Model& model, const DeviceInfo& device, const MemoryNeeds& needs, Index available)
      : shape_(model.architecture().shape), device_(device), needs_(needs), available_(available) {
    const Index rounded = device.activation_type == device.master_type ? 0 : size_of(device.activation_type);
    for (const nn::Parameter& parameter : model.table())
      fixed_ += parameter.size() * (needs.weight_copies * size_of(device.master_type) + rounded);
  }

  Index bytes(MicroBatching batching) const { return fixed_ + activations(batching); }
  bool fits(MicroBatching batching) const { return bytes(batching) <= available_; }

  /// The largest micro-batches that fit; with recomputation only if not even one sequence does without.
  MicroBatching choose() const {
    // A processor is as fast on a few hundred tokens as on thousands, so it leaves the memory to others.
    const Index modest =
        device_.on_host ? std::max<Index>(16, device_.threads) << 26 : std::numeric_limits<Index>::max();
    MicroBatching batching;
    for (const bool recompute : {false, true}) {
      batching = {device_.token_budget, recompute};
      while (batching.token_budget > needs_.longest_sequence &&
             (!fits(batching) || activations(batching) > modest)) {
        batching.token_budget = std::max(needs_.longest_sequence, batching.token_budget - 64);
      }
      if (fits(batching)) return batching;
    }
    fail("training needs at least ", std::setprecision(3), bytes(batching) / 1e9,
         " GB of memory, and may have ", available_ / 1e9, " GB; all but ", activations(batching) / 1e9,
         " GB is for the weights and the optimizer, whatever the batch size and length");
  }

 private:
  Index activations(MicroBatching batching) const {
    const Index tokens =
        std::max(needs_.longest_sequence, std::min(batching.token_budget, needs_.batch_tokens));
    const Index gathered = needs_.key_copies * 4 * shape_.hidden * size_of(device_.activation_type);
    return activation_bytes(shape_, device_, tokens, batching.recompute) + tokens * gathered;
  }

  Shape shape_;
  DeviceInfo device_;
  MemoryNeeds needs_;
  Index available_;
  Index fixed_ =
      300'000'000;  ///< Libraries' buffers, the data, a head's logits, and a tensor on its way to a file.
};

}  // namespace legere
