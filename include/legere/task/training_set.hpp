// What a task hands to the training loop.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "legere/task/batch_queue.hpp"

namespace legere {

/// Some sequences, and one loss on their logits.
struct Sample {
  std::vector<Sequence> sequences{};
  /// Returns the loss, and adds its gradient to the logits'.
  std::function<double(std::span<const Logits>)> loss{};
};

/// What is known of a sample before it is built.
struct SampleOrigin {
  std::size_t example = 0;              ///< The position of its example in the data.
  std::optional<std::size_t> option{};  ///< If it judges one option alone.
  std::size_t window = 0;               ///< If it is tied to one.
  std::size_t windows = 1;              ///< Of the whole passage.
  bool gold = false;                    ///< It says that its window supports the right answer.
  Index tokens = 0;                     ///< Its cost, in tokens that go forward and backward.
  std::size_t batch_share = 1;          ///< How many of what a batch size counts, pairs or windows, it holds.
};

/// Samples are built when their step comes, so the set holds each passage's tokens only once.
struct TrainingSet {
  std::vector<SampleOrigin> origins{};
  /// Builds the samples with the given numbers. It may consult the model through `scout`, which runs forward
  /// under the step's own dropout. Sequences take their keys from their sample's number.
  std::function<std::vector<Sample>(std::span<const std::size_t> numbers, BatchQueue& scout)> build{};
  /// Labelled answers that lie whole in no window, so that no sample teaches them.
  std::size_t unreachable = 0;
  Index longest_sequence = 0;
  Index most_copies = 0;  ///< Of the question, in one sequence.

  std::size_t size() const { return origins.size(); }

  /// The samples that fill a batch, on average. So an epoch has about as many steps under every policy.
  int samples_in(int batch_size) const {
    double shares = 0;
    for (const SampleOrigin& origin : origins) shares += origin.batch_share;
    return shares == 0 ? batch_size
                       : std::max(1, static_cast<int>(std::lround(batch_size / shares * size())));
  }

  std::vector<std::size_t> all_numbers() const {
    std::vector<std::size_t> all(size());
    std::ranges::iota(all, 0UZ);
    return all;
  }
};

}  // namespace legere
