// The settings of O2U (Huang et al. 2019), which a long-input policy hands to training. See train/o2u.hpp.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "legere/core/json.hpp"

namespace legere {

struct O2u {
  /// The samples that may be dropped.
  enum class Candidates : std::uint8_t {
    fragments,  ///< Those that call one fragment of several right; each question keeps its least suspect one.
    all,        ///< Any, for data whose labels themselves are noisy.
  };
  static constexpr std::array candidates_names{"fragments", "all"};

  double max_rate = 5e-5;
  double min_rate = 1e-6;
  int cycle_epochs = 5;
  int cycles = 1;
  double drop = 0.1;  ///< A share of the candidates.
  Candidates candidates = Candidates::fragments;
  std::optional<int> batch_size{};  ///< In the cycles. Half of the run's own.

  void check() const {
    require(0 <= min_rate && min_rate <= max_rate,
            "O2U's rates must not be negative, nor the least above the most");
    require(cycle_epochs >= 1 && cycles >= 1 && batch_size.value_or(1) >= 1,
            "O2U's cycles, their epochs and their batch size must each be at least 1");
    require(drop >= 0 && drop < 1, "the share that O2U drops must be at least 0 and below 1, not ", drop);
  }

  Json record() const {
    return {{"max_rate", max_rate},
            {"min_rate", min_rate},
            {"cycle_epochs", cycle_epochs},
            {"cycles", cycles},
            {"drop", drop},
            {"candidates", json_of(candidates_names, candidates)},
            {"batch_size", json_of(batch_size)}};
  }
};

}  // namespace legere
