// Sequences laid end to end as one batch, and sent to the device in one piece.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "legere/nn/model.hpp"
#include "legere/task/sequence.hpp"

namespace legere {

class PackedBatch {
 public:
  /// The parts of the model that the batch is to go through.
  enum class For : std::uint8_t { encoder, top, both };

  PackedBatch(std::span<const Sequence> sequences, const nn::Model& model, For parts) {
    for (const Sequence& sequence : sequences) {
      require(sequence.read.begin < sequence.read.end && sequence.read.end <= sequence.ids.size(),
              "a head must read at least one token, and only tokens of its sequence");
      for (std::size_t i = sequence.read.begin; i < sequence.read.end; ++i) read_.add(identity(sequence, i));
      read_.end_segment();
      if (parts != For::top) add_tokens(sequence, model.architecture());
    }
    for (std::size_t first = 0, end = 0; parts != For::encoder && first < sequences.size(); first = end) {
      for (++end; end < sequences.size() && sequences[end].continues;) ++end;
      sequences_.add(static_cast<std::int32_t>(sequences[first].key.bits >> 32));
      sequences_.end_segment();
      if (model.fuses()) add_windows(first, end);
    }
  }

  Index read_count() const { return std::ssize(read_.identities); }

  nn::Batch upload(const Device& device, nn::Arena& arena) const {
    nn::Batch batch;
    std::vector<std::pair<const Numbers*, Tensor*>> lists{{&ids_, &batch.ids},
                                                          {&positions_, &batch.positions},
                                                          {&types_, &batch.types},
                                                          {&across_rows_, &batch.across_rows}};
    if (read_rows_.size() < ids_.size()) lists.emplace_back(&read_rows_, &batch.read_rows);
    for (const auto& [layout, placed] : {std::pair{&tokens_, &batch.tokens},
                                         {&read_, &batch.read},
                                         {&sequences_, &batch.sequences},
                                         {&across_, &batch.across},
                                         {&fused_, &batch.fused}}) {
      placed->segments.longest = layout->longest;
      lists.emplace_back(&layout->offsets, &placed->segments.offsets);
      lists.emplace_back(&layout->identities, &placed->identities);
    }

    Numbers all;
    for (const auto& [numbers, placed] : lists) all.insert(all.end(), numbers->begin(), numbers->end());
    const Tensor room = arena.take(DType::int32, 1, std::ssize(all));
    device.upload(host_tensor(all), room);
    Index first = 0;
    for (const auto& [numbers, placed] : lists) {
      *placed = room.column_range(first, std::ssize(*numbers));
      first += placed->columns;
    }
    return batch;
  }

  /// Where each sequence's rows begin among `rows`, which came from `batch`; and where the last ends.
  std::span<const std::int32_t> offsets_of(const nn::Rows& rows, const nn::Batch& batch) const {
    return (rows.layout == &batch.sequences ? sequences_
            : rows.layout == &batch.fused   ? fused_
                                            : read_)
        .offsets;
  }

 private:
  using Numbers = std::vector<std::int32_t>;

  struct Layout {
    Numbers offsets{0};
    Numbers identities;
    Index longest = 0;

    void add(std::int32_t identity) { identities.push_back(identity); }
    void end_segment() {
      longest = std::max(longest, std::ssize(identities) - offsets.back());
      offsets.push_back(static_cast<std::int32_t>(identities.size()));
    }
  };

  static std::int32_t identity(const Sequence& sequence, std::size_t token) {
    return static_cast<std::int32_t>(mix32(static_cast<std::uint32_t>(sequence.key.bits + token)));
  }

  void add_tokens(const Sequence& sequence, const nn::Architecture& architecture) {
    require(std::ssize(sequence.ids) <= architecture.max_length(), "a sequence of ", sequence.ids.size(),
            " tokens exceeds the model's limit of ", architecture.max_length());
    const auto last_type = static_cast<std::int32_t>(std::max<Index>(architecture.shape.token_types - 1, 0));
    for (std::size_t i = 0; i < sequence.ids.size(); ++i) {
      if (sequence.read.contains({i, i + 1})) read_rows_.push_back(static_cast<std::int32_t>(ids_.size()));
      ids_.push_back(sequence.ids[i]);
      positions_.push_back(static_cast<std::int32_t>(architecture.first_position + i));
      types_.push_back(i < sequence.passage_begin ? 0 : std::min(sequence.passage_type, last_type));
      tokens_.add(identity(sequence, i));
    }
    tokens_.end_segment();
  }

  /// The sequences from `first` up to `end` are windows of one passage, so each has as many rows that are
  /// read.
  void add_windows(std::size_t first, std::size_t end) {
    for (std::int32_t row = 0; row < read_.offsets[first + 1] - read_.offsets[first]; ++row) {
      for (std::size_t window = first; window < end; ++window) {
        across_rows_.push_back(read_.offsets[window] + row);
        across_.add(read_.identities[across_rows_.back()]);
      }
      across_.end_segment();
      fused_.add(read_.identities[read_.offsets[first] + row]);
    }
    fused_.end_segment();
  }

  Numbers ids_, positions_, types_, read_rows_, across_rows_;
  Layout tokens_, read_, sequences_, across_, fused_;
};

}  // namespace legere
