// Noticing a run that does not learn: its loss stays that of a model that ignores its input.
#pragma once

#include <algorithm>
#include <iomanip>
#include <optional>
#include <string>
#include <utility>

#include "legere/core/tensor.hpp"

namespace legere {

class ChanceWatch {
 public:
  explicit ChanceWatch(Index total_steps)
      : total_steps_(total_steps), stretch_(std::max<Index>(30, total_steps / 10)) {}

  /// Gives a warning once, at the end of a stretch of steps that is past the first quarter of the run.
  std::optional<std::string> observe(Index step, double loss, double by_chance) {
    loss_ += loss;
    by_chance_ += by_chance;
    if (++steps_ < stretch_) return std::nullopt;
    const double mean = std::exchange(loss_, 0) / stretch_;
    const double chance = std::exchange(by_chance_, 0) / stretch_;
    steps_ = 0;
    if (4 * step < total_steps_ || mean < 0.98 * chance || std::exchange(warned_, true)) return std::nullopt;
    return concat(
        "the loss is stuck at chance: ", std::setprecision(3), mean, " over steps ", step - stretch_ + 1,
        " to ", step, ", where ignoring the input gives ", chance,
        "; try another learning rate or seed, or a checkpoint with a trained head, and check the labels");
  }

 private:
  Index total_steps_;
  Index stretch_;
  Index steps_ = 0;
  double loss_ = 0;
  double by_chance_ = 0;
  bool warned_ = false;
};

}  // namespace legere
