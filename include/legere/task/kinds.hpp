// The words in which policies say what they are for, so that a wrong pairing can be refused.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

#include "legere/core/json.hpp"

namespace legere {

enum class Task : std::uint8_t { cloze, span };

constexpr std::string_view name_of(Task task) { return task == Task::cloze ? "cloze" : "span"; }

/// What a head asks its loss to judge. A binary logit x comes as the two logits (0, x).
enum class Decision : std::uint8_t { binary, multi_class };

/// Returns the loss for logits whose right class is `target`, and writes its gradient.
using LossFunction =
    std::function<double(std::span<const double> logits, std::size_t target, std::span<double> gradient)>;

/// Every policy but a backend has a name, by which the program and saved models know it.
template <class T>
concept Named = requires(const T& policy) {
  { policy.name } -> std::convertible_to<std::string_view>;
};

/// A head, loss or optimizer may have a member `record()` that gives its settings as a JSON object. A run
/// then refuses to resume under other settings.
template <class Policy>
Json record_of(const Policy& policy) {
  if constexpr (requires { policy.record(); }) return policy.record();
  if constexpr (requires { policy.recorded; }) return policy.recorded;  // It is erased already.
  return Json::object();
}

}  // namespace legere
