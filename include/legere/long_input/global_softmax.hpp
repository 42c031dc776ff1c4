// SlidingWindow's windows, trained with one softmax over all of them (Clark and Gardner 2018's shared
// normalisation), where Bachina et al. 2021 give each window its own. The loss then compares windows, and
// documents, just as the decoder does.
//
//     L = -ln softmax(start logits of all tokens in all windows)[gold start],   and the same for the end
//
// A token in two windows counts once, at its higher logit. "No answer" counts once, in the window where it
// scores least.
#pragma once

#include "legere/long_input/long_input.hpp"

namespace legere {

struct GlobalSoftmax {
  std::optional<int> max_length{};
  std::optional<int> overlap{};

  static constexpr std::string_view name = "global-softmax";
  static constexpr Task only = Task::span;
  static constexpr bool one_softmax = true;

  static std::vector<TokenRange> windows(const Passage& passage) { return covering_windows(passage); }
};

}  // namespace legere
