// The one rule for which policies go together, used by the compiler and by the program.
#pragma once

#include <optional>
#include <string>
#include <type_traits>

#include "legere/heads/head.hpp"
#include "legere/long_input/long_input.hpp"
#include "legere/losses/loss.hpp"

namespace legere {

/// A policy that names the `only` kind it serves pairs with that kind; one that does not pairs with any.
template <class Kind>
constexpr bool serves(std::optional<Kind> only, Kind asked) {
  return !only || *only == asked;
}

/// For policies chosen at run time: why they cannot go together, if they cannot.
inline std::optional<std::string> pairing_problem(Task task, const AnyHead& head, const AnyLoss& loss,
                                                  const AnyLongInput& long_input) {
  if (!serves(loss.only, head.decision))
    return concat("the loss ", loss.name, " does not suit the head ", head.name);
  if (long_input.shares_passage && (long_input.fusion || long_input.o2u))
    return concat("the long-input policy ", long_input.name,
                  " cannot share a passage and also fuse or denoise its windows");
  const bool for_cloze = long_input.fusion || long_input.o2u || long_input.shares_passage;
  if (!serves(long_input.only, task) || (task == Task::span ? for_cloze : long_input.one_softmax)) {
    return concat("the long-input policy ", long_input.name, " does not suit the ", name_of(task), " task");
  }
  return std::nullopt;
}

/// What a type says of itself at compile time, in a static member. An erased policy has an ordinary member
/// instead, and says nothing until it is loaded.
template <class Kind, class Policy>
constexpr std::optional<Kind> only_of() {
  if constexpr (requires { requires std::is_pointer_v<decltype(&Policy::only)>; }) {
    return Policy::only;
  } else {
    return std::nullopt;
  }
}

/// Likewise, the decision that a head asks of its loss.
template <class H>
constexpr std::optional<Decision> decision_of() {
  if constexpr (requires { requires std::is_pointer_v<decltype(&H::decision)>; }) {
    return H::decision;
  } else {
    return std::nullopt;
  }
}

/// False only if the head is known to ask for `decision`, and the loss known not to serve it.
template <class H, class L>
constexpr bool loss_fits(Decision decision) {
  return decision_of<H>() != decision || serves(only_of<Decision, L>(), decision);
}

}  // namespace legere
