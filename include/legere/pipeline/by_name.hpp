// The built-in policies by their names, and the pipelines over erased policies that hold them: for programs
// that learn only at run time what they are to do.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "legere/encoders/albert.hpp"
#include "legere/encoders/bert.hpp"
#include "legere/encoders/distilbert.hpp"
#include "legere/encoders/electra.hpp"
#include "legere/encoders/roberta.hpp"
#include "legere/heads/discriminator.hpp"
#include "legere/heads/masked_lm.hpp"
#include "legere/heads/ranker.hpp"
#include "legere/heads/span.hpp"
#include "legere/long_input/auto_denoise.hpp"
#include "legere/long_input/global_softmax.hpp"
#include "legere/long_input/shared_passage.hpp"
#include "legere/long_input/truncate.hpp"
#include "legere/long_input/upper_attention.hpp"
#include "legere/losses/bi_tempered.hpp"
#include "legere/optimizers/rec_adam.hpp"
#include "legere/pipeline/pipeline.hpp"

namespace legere {

/// A list of policies on one axis, erased to `Any`.
template <class Any, class... Policies>
struct Catalogue {
  static std::vector<std::string> names() { return {std::string(Policies::name)...}; }

  /// `configure` may change the chosen policy's settings before it is erased.
  template <class Configure = std::identity>
  static std::optional<Any> find(std::string_view name, const Configure& configure = {}) {
    std::optional<Any> found;
    const auto consider = [&](auto policy) {
      if (policy.name != name) return;
      static_cast<void>(configure(policy));
      found = Any::of(policy);
    };
    (consider(Policies{}), ...);
    return found;
  }

  static std::string listed() { return comma_separated(names()); }
};

using Encoders = Catalogue<AnyEncoder, Electra<>, Roberta<>, Albert<>, Bert<>, DistilBert<>>;
using ClozeHeads = Catalogue<AnyClozeHead, Discriminator, Ranker, MaskedLm>;
using Losses = Catalogue<AnyLoss, Bce, CrossEntropy, BiTempered>;
using Optimizers = Catalogue<AnyOptimizer, Adam, RecAdam>;
using LongInputs = Catalogue<AnyLongInput, WindowMin, SlidingWindow, Truncate, AutoDenoise, UpperAttention,
                             SharedPassage, GlobalSoftmax>;

/// Whichever built-in encoder the checkpoint's model_type names.
struct AutoEncoder {
  static nn::Architecture describe(const Config& config) {
    const auto model_type = config.get<std::string>("model_type", "");
    const std::optional<AnyEncoder> encoder = Encoders::find(model_type);
    require(encoder.has_value(), config.source(), ": model_type is \"", model_type, "\"; legere has ",
            Encoders::listed());
    return encoder->describe(config);
  }
};

struct AnyBackend {
  std::function<std::shared_ptr<const Device>()> open{};

  template <Backend B>
  static AnyBackend of(const B& backend) {
    return {[backend] { return backend.open(); }};
  }
};

using AnyClozePipeline = Pipeline<AutoEncoder, AnyClozeHead, AnyLoss, AnyOptimizer, AnyLongInput, AnyBackend>;
using AnySpanPipeline = AnyClozePipeline::with<AnySpanHead>;

inline AnyLoss default_loss(Decision decision) {
  return decision == Decision::binary ? AnyLoss::of(DefaultLoss<Discriminator>{})
                                      : AnyLoss::of(DefaultLoss<Span>{});
}

/// The cloze head that a checkpoint was saved with or has the tensors for; failing that, a new discriminator.
inline AnyClozeHead own_cloze_head(const Checkpoint& checkpoint) {
  if (const auto name = checkpoint.settings_for(Task::cloze).find<std::string>("head")) {
    const std::optional<AnyClozeHead> head = ClozeHeads::find(*name);
    require(head.has_value(), checkpoint.settings.source(), ": the head \"", *name, "\" is not one of ",
            ClozeHeads::listed());
    return *head;
  }
  const nn::Architecture architecture = AutoEncoder::describe(checkpoint.config);
  for (const std::string& name : ClozeHeads::names()) {
    AnyClozeHead head = *ClozeHeads::find(name);
    if (Binding(checkpoint.weights, nn::Model(architecture, head.network)).missing().empty()) return head;
  }
  return AnyClozeHead::of(Discriminator{});
}

}  // namespace legere
