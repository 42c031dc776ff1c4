// How a sequence's length is shared between question and passage, and how a passage is cut into windows.
#pragma once

#include <algorithm>
#include <ranges>
#include <vector>

#include "legere/core/tensor.hpp"
#include "legere/task/sequence.hpp"

namespace legere {

/// What a long-input policy is asked to cut. In tokens; `overlap` is always below `room`.
struct Passage {
  std::size_t length = 0;
  std::size_t room = 0;  ///< The most that fit beside the question.
  std::size_t overlap = 0;
};

/// Every token is in a window, and every run of up to overlap + 1 tokens is whole in one.
/// An empty passage has one empty window.
inline std::vector<TokenRange> covering_windows(const Passage& passage) {
  namespace views = std::views;
  // A window that starts within the last `overlap` tokens would add none.
  const std::size_t starts = std::max(passage.length, passage.overlap + 1) - passage.overlap;
  return views::iota(std::size_t{0}, starts) | views::stride(passage.room - passage.overlap) |
         views::transform([&](std::size_t begin) {
           return TokenRange{begin, std::min(begin + passage.room, passage.length)};
         }) |
         std::ranges::to<std::vector>();
}

/// Checked once, so that no later input can make the windows impossible.
class LengthBudget {
 public:
  LengthBudget(int max_length, int overlap, Index model_limit, const PairTemplate& frame)
      : max_length_(max_length), overlap_(overlap) {
    const auto controls = static_cast<Index>(Sequence::control_tokens(frame));
    const Index shortest = controls + 8;
    require(max_length >= shortest && max_length <= model_limit, "the maximum length must be from ", shortest,
            " to ", model_limit, " tokens for this model, not ", max_length);
    usable_ = max_length - controls;
    const Index most_overlap = usable_ * 3 / 4;
    require(overlap >= 0 && overlap <= most_overlap, "the overlap must be from 0 to ", most_overlap,
            " tokens at a maximum length of ", max_length, ", not ", overlap);
  }

  int max_length() const { return max_length_; }
  int overlap() const { return overlap_; }

  /// Two thirds of what the overlap leaves, so that windows always advance by at least the other third.
  std::size_t longest_question() const { return (usable_ - overlap_) * 2 / 3; }

  Passage passage(std::size_t length, std::size_t question_length) const {
    return {length, usable_ - question_length, static_cast<std::size_t>(overlap_)};
  }

 private:
  int max_length_;
  int overlap_;
  Index usable_ = 0;
};

}  // namespace legere
