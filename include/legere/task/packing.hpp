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
    const bool gathers =
        std::ranges::any_of(sequences, [](const Sequence& one) { return !one.copies.empty(); });
    for (const Sequence& sequence : sequences) {
      const Strand trunk = sequence.trunk();
      for (const Strand& strand : sequence.copies.empty() ? std::span(&trunk, 1) : std::span(sequence.copies))
        add_read(strand, parts != For::encoder && !sequence.continues);
      if (parts == For::top) continue;
      if (gathers) add_keys(sequence);
      add_tokens(sequence, trunk, model.architecture());
      for (const Strand& copy : sequence.copies) add_tokens(sequence, copy, model.architecture());
    }
    for (std::size_t first = 0, end = 0; parts != For::encoder && model.fuses() && first < sequences.size();
         first = end) {
      for (++end; end < sequences.size() && sequences[end].continues;) ++end;
      add_windows(first, end);
    }
  }

  Index read_count() const { return std::ssize(read_.entries); }

  nn::Batch upload(const Device& device, nn::Arena& arena) const {
    nn::Batch batch;
    std::vector<std::pair<const Numbers*, Tensor*>> lists{{&ids_, &batch.ids},
                                                          {&positions_, &batch.positions},
                                                          {&types_, &batch.types},
                                                          {&across_rows_, &batch.across_rows}};
    if (read_rows_.size() < ids_.size()) lists.emplace_back(&read_rows_, &batch.read_rows);
    const auto place = [&](const Layout& layout, Segments& segments, Tensor& entries) {
      segments.longest = layout.longest;
      lists.emplace_back(&layout.offsets, &segments.offsets);
      lists.emplace_back(&layout.entries, &entries);
    };
    for (const auto& [layout, placed] : {std::pair{&tokens_, &batch.tokens},
                                         {&read_, &batch.read},
                                         {&sequences_, &batch.sequences},
                                         {&across_, &batch.across},
                                         {&fused_, &batch.fused}}) {
      place(*layout, placed->segments, placed->identities);
    }
    if (!keys_.entries.empty()) {
      place(keys_, batch.keys.segments, batch.keys.rows);
      place(read_keys_, batch.read_keys.segments, batch.read_keys.rows);
    }

    Numbers all;
    for (const auto& [numbers, placed] : lists) all.append_range(*numbers);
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

  /// Segments of rows' identities, or of their numbers.
  struct Layout {
    Numbers offsets{0};
    Numbers entries;
    Index longest = 0;

    void add(std::int32_t entry) { entries.push_back(entry); }
    void end_segment() {
      longest = std::max(longest, std::ssize(entries) - offsets.back());
      offsets.push_back(static_cast<std::int32_t>(entries.size()));
    }
  };

  static std::int32_t identity(const Strand& strand, std::size_t token) {
    return static_cast<std::int32_t>(mix32(static_cast<std::uint32_t>(strand.key.bits + token)));
  }

  void add_read(const Strand& strand, bool has_logits) {
    require(strand.read.begin < strand.read.end && strand.read.end <= strand.tokens.size(),
            "a head must read at least one token, and only tokens of its sequence");
    for (std::size_t i = strand.read.begin; i < strand.read.end; ++i) read_.add(identity(strand, i));
    read_.end_segment();
    if (!has_logits) return;
    sequences_.add(static_cast<std::int32_t>(strand.key.bits >> 32));
    sequences_.end_segment();
  }

  void add_tokens(const Sequence& sequence, const Strand& strand, const nn::Architecture& architecture) {
    require(std::cmp_less_equal(strand.tokens.size(), architecture.max_length()), "a sequence of ",
            strand.tokens.size(), " tokens exceeds the model's limit of ", architecture.max_length());
    const auto last_type = static_cast<std::int32_t>(std::max<Index>(architecture.shape.token_types - 1, 0));
    const bool is_copy = strand.tokens.begin > 0;
    for (std::size_t i = 0; i < strand.tokens.size(); ++i) {
      if (strand.read.contains({i, i + 1})) read_rows_.push_back(static_cast<std::int32_t>(ids_.size()));
      ids_.push_back(sequence.ids[strand.tokens.begin + i]);
      positions_.push_back(static_cast<std::int32_t>(architecture.first_position + i));
      types_.push_back(is_copy || i < sequence.passage_begin ? 0
                                                             : std::min(sequence.passage_type, last_type));
      tokens_.add(identity(strand, i));
    }
    tokens_.end_segment();
  }

  /// Before the sequence's tokens are added.
  void add_keys(const Sequence& sequence) {
    const auto add = [first = ids_.size()](Layout& keys, std::initializer_list<TokenRange> ranges) {
      for (const auto [begin, end] : ranges) {
        for (std::size_t i = begin; i < end; ++i) keys.add(static_cast<std::int32_t>(first + i));
      }
      keys.end_segment();
    };
    const TokenRange trunk = sequence.trunk().tokens;
    add(keys_, {trunk});
    if (sequence.copies.empty()) add(read_keys_, {trunk});
    for (const Strand& copy : sequence.copies) {
      for (Layout* keys : {&keys_, &read_keys_})
        add(*keys, {copy.tokens, {sequence.passage_begin, trunk.end}});
    }
  }

  /// The sequences from `first` up to `end` are windows of one passage, so each has as many rows that are
  /// read.
  void add_windows(std::size_t first, std::size_t end) {
    for (std::int32_t row = 0; row < read_.offsets[first + 1] - read_.offsets[first]; ++row) {
      for (std::size_t window = first; window < end; ++window) {
        across_rows_.push_back(read_.offsets[window] + row);
        across_.add(read_.entries[across_rows_.back()]);
      }
      across_.end_segment();
      fused_.add(read_.entries[read_.offsets[first] + row]);
    }
    fused_.end_segment();
  }

  Numbers ids_, positions_, types_, read_rows_, across_rows_;
  Layout tokens_, read_, sequences_, across_, fused_, keys_, read_keys_;
};

}  // namespace legere
