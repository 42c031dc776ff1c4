// A model with values on a device: what a pipeline holds, whatever its task and policies.
// It is immutable and cheap to copy; training gives a new one.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "legere/encoders/encoder.hpp"
#include "legere/heads/head.hpp"
#include "legere/pipeline/binding.hpp"
#include "legere/pipeline/checkpoint.hpp"
#include "legere/train/learner.hpp"

namespace legere {

class Network {
 public:
  Network(Checkpoint checkpoint, const AnyEncoder& encoder, const AnyHead& head,
          std::shared_ptr<const Device> device, const nn::HeadBuilder& fusion = {})
      : checkpoint_(std::move(checkpoint)),
        device_(std::move(device)),
        model_(std::make_shared<const nn::Model>(describe(checkpoint_, encoder), head.network, fusion)) {
    const Binding binding(checkpoint_.weights, *model_);
    missing_ = binding.missing();
    unused_ = binding.unused();
    values_ = [binding](RandomKey key) { return binding.source(key); };
    if (!missing_.empty()) {
      unready_ = concat(checkpoint_.name, " has no trained ", head.name, " head",
                        fusion ? " over fused windows" : "", " (it lacks ", missing_.front(),
                        "); fine-tune it first, or use a checkpoint that has one");
    } else if (!fusion && checkpoint_.settings.get("fuses_windows", false)) {
      unready_ =
          concat(checkpoint_.name, " was trained with the long-input policy ",
                 checkpoint_.settings.get<std::string>("long_input", ""),
                 ", and its head reads what that gives; load it with that policy, or fine-tune it first");
    }
  }

  const Checkpoint& checkpoint() const { return checkpoint_; }
  const Tokenizer& tokenizer() const { return checkpoint_.tokenizer; }
  const Device& device() const { return *device_; }
  const nn::Model& model() const { return *model_; }
  const std::vector<std::string>& missing_tensors() const { return missing_; }
  const std::vector<std::string>& unused_tensors() const { return unused_; }
  bool is_ready() const { return unready_.empty(); }

  /// The unrounded values. Refuses a head that was never trained.
  nn::ValueSource values() const {
    require(is_ready(), unready_);
    return values_({});
  }

  /// Where training starts. `key` draws the tensors that the checkpoint lacks.
  nn::ValueSource starting_values(RandomKey key) const { return values_(key); }

  /// The weights as prediction uses them. They are packed at the first call, since training has no use for
  /// them.
  const nn::PackedParameters& packed() const {
    const std::scoped_lock lock(packed_->mutex);
    if (!packed_->parameters) packed_->parameters.emplace(*device_, model_->table(), values());
    return *packed_->parameters;
  }

  /// For prediction; it must not outlive the network.
  Runner runner(std::function<void()> before_pass = {}) const {
    return {*device_,
            *model_,
            packed().views(),
            {device_->info().token_budget},
            std::move(before_pass),
            device_->info().lanes,
            // A GPU has a pool of its own, from which training could use the memory.
            device_->info().on_host ? packed_->arenas.borrow() : std::make_shared<Runner::Arenas>()};
  }

  /// For training; it must not outlive the network.
  Learner learner(RandomKey key, std::optional<MicroBatching> batching = {},
                  std::function<void()> before_pass = {}) const {
    return {*device_,
            *model_,
            values_(key),
            missing_,
            batching.value_or(MicroBatching{device_->info().token_budget}),
            std::move(before_pass)};
  }

  Network without_packed_weights() const {
    Network same = *this;
    same.packed_ = std::make_shared<Packed>();
    return same;
  }

  /// The same model with trained values, which must not change while the result is in use.
  Network with_values(nn::ValueSource source) const {
    Network trained = without_packed_weights();
    trained.missing_.clear();
    trained.unready_.clear();
    trained.values_ = [source = std::move(source)](RandomKey) { return source; };
    return trained;
  }

 private:
  struct Packed {
    std::mutex mutex;
    std::optional<nn::PackedParameters> parameters;
    Spares<Runner::Arenas> arenas;
  };

  static nn::Architecture describe(const Checkpoint& checkpoint, const AnyEncoder& encoder) {
    nn::Architecture architecture = encoder.describe(checkpoint.config);
    architecture.tied_decoder =
        architecture.tied_decoder && !has_own_decoder(checkpoint.weights, architecture);
    require(std::cmp_less_equal(checkpoint.tokenizer.vocabulary_size(), architecture.shape.vocabulary),
            checkpoint.name, ": the tokenizer has ", checkpoint.tokenizer.vocabulary_size(),
            " tokens, but the model only ", architecture.shape.vocabulary);
    return architecture;
  }

  Checkpoint checkpoint_;
  std::shared_ptr<const Device> device_;
  std::shared_ptr<const nn::Model> model_;
  std::vector<std::string> missing_, unused_;
  std::string unready_;  ///< Why it can neither predict nor be saved, if so.
  std::function<nn::ValueSource(RandomKey)> values_;
  std::shared_ptr<Packed> packed_ = std::make_shared<Packed>();
};

}  // namespace legere
