// Reads each window of the passage once for all options, where Wang et al. 2021 read it once for each. It is
// not from the paper, and is another function than the paper's: a model is trained for it and saved with it.
//
//     tokens                                     positions                  attend to
//     [CLS] question with a mask [SEP] window    from 0                     each other
//     [CLS] question with option o [SEP]         from 0, for each option    themselves, and the window
//
// The window never sees an option, and no option sees another, so a score is the same whichever other options
// there are. Over several windows each option keeps its best, as under WindowMin.
#pragma once

#include "legere/long_input/long_input.hpp"

namespace legere {

struct SharedPassage {
  std::optional<int> max_length{};
  std::optional<int> overlap{};

  static constexpr std::string_view name = "shared-passage";
  static constexpr Task only = Task::cloze;
  static constexpr bool shares_passage = true;

  static std::vector<TokenRange> windows(const Passage& passage) { return covering_windows(passage); }
};

}  // namespace legere
