// Matching a model's parameters with a checkpoint's tensors, by name and shape.
#pragma once

#include <algorithm>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "legere/checkpoint/weights.hpp"
#include "legere/nn/model.hpp"
#include "legere/train/parameter_files.hpp"

namespace legere {

/// A bare encoder is saved without the family's prefix, and one with a head has it.
inline std::string stored_name(const Weights& weights, const nn::Architecture& architecture,
                               const std::string& name) {
  const std::string prefix = architecture.in_encoder("");
  return weights.find(name) == nullptr && name.starts_with(prefix) ? name.substr(prefix.size()) : name;
}

/// Whether the file's masked-LM decoder is a matrix of its own, whatever the config says about tying.
inline bool has_own_decoder(const Weights& weights, const nn::Architecture& architecture) {
  const StoredTensor* words = weights.find(stored_name(weights, architecture, architecture.word_table()));
  const StoredTensor* decoder = weights.find(architecture.masked_lm.decoder + ".weight");
  if (words == nullptr || decoder == nullptr || words->shape() != decoder->shape()) return false;
  std::vector<float> one(1 << 14);
  std::vector<float> other(one.size());
  for (Index first = 0; first < words->size() && one == other; first += std::ssize(one)) {
    const Index count = std::min(std::ssize(one), words->size() - first);
    words->read(first, std::span(one).first(count));
    decoder->read(first, std::span(other).first(count));
  }
  decoder->release();
  return one != other;
}

class Binding {
 public:
  /// Throws if a tensor of the encoder is missing, or any has the wrong shape.
  Binding(Weights weights, const nn::Model& model)
      : weights_(std::move(weights)), initial_deviation_(model.architecture().initial_deviation) {
    const nn::Architecture& architecture = model.architecture();
    const std::vector<std::string> stored = weights_.names();
    std::set<std::string> unused(stored.begin(), stored.end());
    unused.erase(stored_name(weights_, architecture, architecture.in_encoder("embeddings.position_ids")));

    for (const nn::Parameter& parameter : model.table()) {
      Bound& bound = bound_.emplace_back(Bound{parameter, {}, {}});
      for (const std::string& name : parameter.names) {
        std::string found = stored_name(weights_, architecture, name);
        if (weights_.find(found) == nullptr) found = parameter.alias;
        unused.erase(found);
        unused.erase(parameter.alias);
        bound.starts.push_back(model.table().start_of(name));
        bound.parts.push_back(weights_.find(found));
        if (bound.parts.back() != nullptr) {
          check(*bound.parts.back(), found, parameter.stored_shape());
        } else {
          require(parameter.in_head, weights_.source().string(), ": lacks the encoder's tensor ", name);
          missing_.push_back(name);
        }
      }
    }
    unused_.assign(unused.begin(), unused.end());
  }

  const std::vector<std::string>& missing() const { return missing_; }
  const std::vector<std::string>& unused() const { return unused_; }

  /// The checkpoint's own values, and for a missing tensor new ones drawn from `key`.
  nn::ValueSource source(RandomKey key) const {
    return [self = std::make_shared<const Binding>(*this), key](nn::ParameterId id, Index first,
                                                                std::span<float> out) {
      const Bound& bound = self->bound_[id];
      for_each_part(bound.parameter, first, out, [&](std::size_t part, Index within, std::span<float> piece) {
        if (bound.parts[part] != nullptr) return read_once(*bound.parts[part], within, piece);
        for (float& value : piece) value = self->new_value(bound, part, within++, key[id]);
      });
    };
  }

 private:
  struct Bound {
    nn::Parameter parameter;
    std::vector<const StoredTensor*> parts;  ///< Null where missing.
    std::vector<nn::Start> starts;
  };

  static std::string spelled(const std::vector<Index>& shape) { return "[" + comma_separated(shape) + "]"; }

  void check(const StoredTensor& tensor, const std::string& name, const std::vector<Index>& shape) const {
    if (tensor.shape() != shape) {
      fail(weights_.source().string(), ": ", name, " has shape ", spelled(tensor.shape()),
           ", but the config calls for ", spelled(shape));
    }
    require(tensor.is_floating(), weights_.source().string(), ": ", name,
            " does not hold floating-point numbers");
  }

  float new_value(const Bound& bound, std::size_t part, Index element, RandomKey key) const {
    const nn::Parameter& parameter = bound.parameter;
    if (parameter.role == nn::Role::gain) return 1;
    if (parameter.role == nn::Role::bias || bound.starts[part] == nn::Start::zero) return 0;
    if (bound.starts[part] == nn::Start::identity)
      return element / parameter.columns == element % parameter.columns ? 1 : 0;
    return static_cast<float>(initial_deviation_ * key[part * parameter.part_size() + element].normal());
  }

  Weights weights_;
  double initial_deviation_;
  std::vector<Bound> bound_;
  std::vector<std::string> missing_, unused_;
};

}  // namespace legere
