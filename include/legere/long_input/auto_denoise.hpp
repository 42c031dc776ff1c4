// Auto denoising (Wang et al. 2021, section 3.2). Every fragment of the passage is a sample with its option's
// label, which is wrong for the fragments that lack the evidence. O2U finds and drops the worst of those, and
// the paper trains on the rest with the BiTempered loss. Prediction is as WindowMin's.
//
//     logit = min_i D(F([question with the option; fragment i]))          (4)
#pragma once

#include "legere/long_input/long_input.hpp"

namespace legere {

struct AutoDenoise {
  std::optional<int> max_length{};
  std::optional<int> overlap{};
  O2u o2u{};

  static constexpr std::string_view name = "auto-denoise";
  static constexpr Task only = Task::cloze;

  static std::vector<TokenRange> windows(const Passage& passage) { return covering_windows(passage); }
};

}  // namespace legere
