// The loss axis. A loss judges one classification, on the host, and gives value and gradient in one call.
#pragma once

#include <concepts>
#include <optional>
#include <span>
#include <string>

#include "legere/task/kinds.hpp"

namespace legere {

/// A loss may also have a member `only`, the one Decision that it serves.
template <class T>
concept Loss = Named<T> && requires(const T& loss, std::span<const double> logits, std::size_t target,
                                    std::span<double> gradient) {
  { loss.evaluate(logits, target, gradient) } -> std::convertible_to<double>;
};

struct AnyLoss {
  std::string name{};
  std::optional<Decision> only{};
  LossFunction evaluate{};
  Json recorded = Json::object();

  template <Loss L>
  static AnyLoss of(const L& loss) {
    AnyLoss erased{.name = std::string(loss.name),
                   .evaluate = [loss](auto logits, std::size_t target,
                                      auto gradient) { return loss.evaluate(logits, target, gradient); },
                   .recorded = record_of(loss)};
    if constexpr (requires { loss.only; }) erased.only = loss.only;
    return erased;
  }
};

}  // namespace legere
