// What every layer is handed during one pass over one batch, and the contract that layers share.
#pragma once

#include <concepts>
#include <optional>
#include <span>

#include "legere/core/device.hpp"
#include "legere/nn/arena.hpp"
#include "legere/nn/parameters.hpp"

namespace legere::nn {

/// Whose rows a matrix holds.
struct RowLayout {
  Segments segments{};
  Tensor identities{};  ///< int32 [1, rows]; see DropoutMask.
};

/// For each segment of queries, the tokens that it attends to. A token may stand in several segments.
struct KeyRows {
  Segments segments{};
  Tensor rows{};  ///< int32 [1, keys]
};

/// A batch on the device. Tokens are packed, never padded: the sequences lie one after another.
struct Batch {
  Tensor ids{};        ///< int32 [1, tokens], as are the next two.
  Tensor positions{};  ///< Rows of the position table.
  Tensor types{};
  RowLayout tokens{};
  Tensor read_rows{};  ///< int32 [1, rows that the head reads]. Absent when it reads them all.
  RowLayout read{};
  RowLayout sequences{};  ///< One row for each; for a model that fuses windows, for each set of windows.

  // Only for a model that fuses windows. Where k windows each have r rows that are read:
  Tensor across_rows{};  ///< int32; the read rows, ordered so that a token's k windows are neighbours.
  RowLayout across{};    ///< Those rows, in r segments of k.
  RowLayout fused{};     ///< One segment of r rows.

  // Only where copies of a question share a passage. Otherwise each segment attends to itself.
  KeyRows keys{};       ///< For the segments of `tokens`.
  KeyRows read_keys{};  ///< For those of `read`.
};

/// Activations: [rows, width], and whose they are.
struct Rows {
  Tensor values{};
  const RowLayout* layout = nullptr;
};

/// The randomness of one training step.
struct Noise {
  RandomKey key{};
  std::optional<double> rate{};  ///< In place of every layer's own dropout rate.
};

/// What a forward pass keeps of its activations, for a backward pass.
enum class Keep : std::uint8_t {
  nothing,
  block_inputs,  ///< The backward pass computes each block again: a third more time, and one block's memory.
  all,
};

class Pass {
 public:
  /// Without `noise`, dropout is off.
  Pass(const Device& device, std::span<const ParameterViews> parameters, Arena& arena, const Batch& batch,
       Keep keep, std::optional<Noise> noise)
      : device_(&device),
        parameters_(parameters),
        arena_(&arena),
        batch_(&batch),
        keep_(keep),
        noise_(noise) {}

  const Device& device() const { return *device_; }
  const Batch& batch() const { return *batch_; }
  Arena& arena() const { return *arena_; }
  bool keeps() const { return keep_ != Keep::nothing; }
  bool recomputes() const { return keep_ == Keep::block_inputs; }
  const ParameterViews& operator[](ParameterId id) const { return parameters_[id]; }

  /// Uninitialised, in the activation type.
  Tensor activations(Index rows, Index columns) const {
    return arena_->take(device_->info().activation_type, rows, columns);
  }
  Tensor like(Tensor other) const { return activations(other.rows, other.columns); }
  /// Uninitialised, in the master type.
  Tensor precise(Index rows, Index columns) const {
    return arena_->take(device_->info().master_type, rows, columns);
  }

  /// Each call is another site, numbered in the order of the forward pass.
  DropoutMask next_dropout(double rate, const RowLayout& rows) {
    if (!noise_) return {};
    return DropoutMask::make(noise_->rate.value_or(rate), noise_->key[sites_++], rows.identities);
  }
  /// A layer that runs again from the same site draws the same masks.
  std::uint64_t site() const { return sites_; }
  void go_to_site(std::uint64_t site) { sites_ = site; }

 private:
  const Device* device_;
  std::span<const ParameterViews> parameters_;
  Arena* arena_;
  const Batch* batch_;
  Keep keep_;
  std::optional<Noise> noise_;
  std::uint64_t sites_ = 0;
};

/// `forward` fills a cache that the caller owns. `backward` takes the gradient of the output, which it may
/// overwrite, adds to the gradients of its parameters, and returns the gradient of the input.
template <class T>
concept Layer = requires(const T& layer, Pass& pass, Rows x, Tensor d_y, typename T::Cache& cache) {
  { layer.forward(pass, x, cache) } -> std::same_as<Rows>;
  { layer.backward(pass, d_y, cache) } -> std::same_as<Tensor>;
};

}  // namespace legere::nn
