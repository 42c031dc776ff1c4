// The long-input axis: which windows of a passage the encoder reads. Over several windows, a cloze option
// keeps its best score and a span question its best span.
#pragma once

#include <concepts>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "legere/nn/model.hpp"
#include "legere/task/kinds.hpp"
#include "legere/task/o2u_settings.hpp"
#include "legere/task/windows.hpp"

namespace legere {

/// A policy may also have these members:
///   only        the one Task that it serves
///   max_length  tokens in a sequence; if unset, the saved model's, or else 512 or the model's limit
///   overlap     tokens that neighbouring windows share; if unset, the saved model's, or else the default
/// and, for cloze, at most one of these:
///   fusion(table, architecture)  a Chain from the rows `read` of a Batch to its rows `fused`
///   o2u                          an O2u: training labels every window, and filters the labels
///   shares_passage               if true, each window is read once for all options
/// or, for span:
///   one_softmax                  if true, training takes one softmax over all of a question's windows
template <class T>
concept LongInput = Named<T> && requires(const T& policy, const Passage& passage) {
  { policy.windows(passage) } -> std::same_as<std::vector<TokenRange>>;
};

struct AnyLongInput {
  std::string name{};
  std::optional<Task> only{};
  std::optional<int> max_length{};
  std::optional<int> overlap{};
  std::function<std::vector<TokenRange>(const Passage&)> windows{};
  nn::HeadBuilder fusion{};
  std::optional<O2u> o2u{};
  bool shares_passage = false;
  bool one_softmax = false;

  template <LongInput L>
  static AnyLongInput of(const L& policy) {
    AnyLongInput erased{.name = std::string(policy.name), .overlap = 0};
    if constexpr (requires { policy.only; }) erased.only = policy.only;
    if constexpr (requires { policy.max_length; }) erased.max_length = policy.max_length;
    if constexpr (requires { policy.overlap; }) erased.overlap = policy.overlap;
    if constexpr (requires { policy.o2u; }) erased.o2u = policy.o2u;
    if constexpr (requires { policy.shares_passage; }) erased.shares_passage = policy.shares_passage;
    if constexpr (requires { policy.one_softmax; }) erased.one_softmax = policy.one_softmax;
    if constexpr (std::is_same_v<L, AnyLongInput>) {
      erased.fusion = policy.fusion;
    } else if constexpr (requires { &L::fusion; }) {
      erased.fusion = [policy](auto& table, const auto& architecture) {
        return policy.fusion(table, architecture);
      };
    }
    erased.windows = [policy](const Passage& passage) {
      std::vector<TokenRange> windows = policy.windows(passage);
      const auto fits = [&](TokenRange w) {
        return w.begin <= w.end && w.end <= passage.length && w.size() <= passage.room;
      };
      require(!windows.empty() && std::ranges::all_of(windows, fits), policy.name,
              " must give at least one window, each within the passage and the room");
      return windows;
    };
    return erased;
  }
};

}  // namespace legere
