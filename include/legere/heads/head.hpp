// The head axis. A head is a few layers on the encoder's output, and the meaning of their logits.
#pragma once

#include <algorithm>
#include <concepts>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "legere/nn/model.hpp"
#include "legere/task/cloze.hpp"
#include "legere/task/kinds.hpp"
#include "legere/task/span.hpp"

namespace legere {

/// Options that share one loss.
using OptionGroup = std::vector<std::size_t>;

inline OptionGroup all_options(std::size_t count) {
  OptionGroup all(count);
  std::ranges::iota(all, 0UZ);
  return all;
}

inline std::size_t gold_among(std::span<const OptionOutput> group) {
  return std::ranges::find(group, true, &OptionOutput::gold) - group.begin();
}

template <class T>
concept Head =
    Named<T> && requires(const T& head, nn::ParameterTable& table, const nn::Architecture& architecture) {
      { head.decision } -> std::convertible_to<Decision>;
      { head.network(table, architecture) } -> std::same_as<nn::Chain>;
      // The end of the name of transformers' class for it, such as "ForMaskedLM"; "Model" if there is none.
      { head.transformers_class(architecture) } -> std::convertible_to<std::string>;
    };

/// With a member `shares_longest_probe` that is true, training reads all options of a sample from the probe
/// with the most rows, in one pass.
template <class T>
concept ClozeHead =
    Head<T> && requires(const T& head, const FilledQuestion& question, const Tokenizer& tokenizer,
                        const OptionOutput& output, std::span<const OptionOutput> group,
                        const LossFunction& loss, std::size_t count, std::size_t gold) {
      { head.probe(question, tokenizer) } -> std::same_as<Probe>;
      { head.logit(output) } -> std::convertible_to<double>;
      { head.higher_is_better } -> std::convertible_to<bool>;
      // The training samples that a question of `count` options gives.
      { head.samples(count, gold) } -> std::same_as<std::vector<OptionGroup>>;
      // The loss of one of them; it adds its gradient to the outputs' logits.
      { head.loss(group, loss) } -> std::convertible_to<double>;
    };

/// Its network gives a start logit and an end logit for every token.
template <class T>
concept SpanHead = Head<T> && requires(const T& head) {
  { head.settings() } -> std::same_as<SpanSettings>;
};

/// What the erased heads of both tasks share.
struct AnyHead {
  std::string name{};
  Decision decision = Decision::multi_class;
  nn::HeadBuilder network{};
  std::function<std::string(const nn::Architecture&)> transformers_class{};
  Json recorded = Json::object();

  template <Head H>
  static AnyHead of(const H& head) {
    return {std::string(head.name), head.decision,
            [head](auto& table, const auto& architecture) { return head.network(table, architecture); },
            [head](const auto& architecture) { return head.transformers_class(architecture); },
            record_of(head)};
  }
};

struct AnyClozeHead : AnyHead {
  std::function<Probe(const FilledQuestion&, const Tokenizer&)> probe{};
  std::function<double(const OptionOutput&)> logit{};
  bool higher_is_better = true;
  std::function<std::vector<OptionGroup>(std::size_t, std::size_t)> samples{};
  std::function<double(std::span<const OptionOutput>, const LossFunction&)> loss{};
  bool shares_longest_probe = false;

  template <ClozeHead H>
  static AnyClozeHead of(const H& head) {
    AnyClozeHead erased{
        AnyHead::of(head),
        [head](const auto& question, const auto& tokenizer) { return head.probe(question, tokenizer); },
        [head](const auto& output) { return head.logit(output); },
        head.higher_is_better,
        [head](std::size_t count, std::size_t gold) { return head.samples(count, gold); },
        [head](auto group, const auto& loss) { return head.loss(group, loss); }};
    if constexpr (requires { head.shares_longest_probe; })
      erased.shares_longest_probe = head.shares_longest_probe;
    return erased;
  }
};

struct AnySpanHead : AnyHead {
  SpanSettings given{};

  SpanSettings settings() const { return given; }

  template <SpanHead H>
  static AnySpanHead of(const H& head) {
    return {AnyHead::of(head), head.settings()};
  }
};

}  // namespace legere
