// From a cloze question to the sequences that the encoder reads, and from their logits to each option's
// score.
//
// A view is what gives an option one logit: a window, or under a policy that fuses windows, all of them.
#pragma once

#include <algorithm>
#include <iterator>
#include <limits>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "legere/pipeline/reading.hpp"

namespace legere {

struct ClozeQuestion {
  std::vector<Probe> probes{};          ///< The distinct ones.
  std::vector<std::size_t> probe_of{};  ///< For each option, as are the pieces.
  std::vector<TokenIds> pieces{};
  bool cut = false;
  std::shared_ptr<const TokenIds> passage{};
  std::vector<TokenRange> windows{};
  bool fused = false;
  TokenIds masked{};  ///< If the options share the passage, the question that it is read with.

  /// What stands beside a window. It is one length for all options, so that they see the same fragments.
  std::size_t length() const {
    if (!masked.empty()) return masked.size();
    std::size_t longest = 0;
    for (const Probe& probe : probes) longest = std::max(longest, probe.ids.size());
    return longest;
  }

  std::size_t views() const { return fused ? 1 : windows.size(); }
  std::span<const TokenRange> windows_of(std::size_t view) const {
    return fused ? std::span(windows) : std::span(windows).subspan(view, 1);
  }
};

/// An option, the probe that it is read from, and its best view so far.
struct OptionReading {
  std::size_t option = 0;
  std::size_t probe = 0;
  std::size_t view = 0;
  double score = -std::numeric_limits<double>::infinity();
  std::vector<double> in_each_view{};  ///< Filled if it has room.

  void observe(std::size_t in_view, double found) {
    if (in_view < in_each_view.size()) in_each_view[in_view] = found;
    if (found <= score) return;
    view = in_view;
    score = found;
  }
};

class ClozeReader {
 public:
  using Readings = std::vector<OptionReading>;
  using Bundle = std::vector<std::size_t>;  ///< Numbers of probes: one, or all that share a passage.

  ClozeReader(AnyClozeHead head, AnyLongInput long_input, const Network& network)
      : head_(std::move(head)),
        windowing_(std::move(long_input), Task::cloze, network),
        tokenizer_(network.tokenizer()) {}

  const AnyClozeHead& head() const { return head_; }
  const Windowing& windowing() const { return windowing_; }
  double sign() const { return head_.higher_is_better ? 1 : -1; }

  /// The question's own part: all but the passage and its windows.
  ClozeQuestion pose(const ClozeExample& example) const {
    return detail::naming_example(example.id, [&] {
      require(!example.options.empty(), "the question has no options");
      ClozeQuestion question{.fused = static_cast<bool>(windowing_.policy().fusion)};
      std::map<Probe, std::size_t> numbers;
      for (const std::string& option : example.options) {
        const FilledQuestion filled =
            fill_blank(tokenizer_, example.question, option, windowing_.longest_question());
        const auto [probe, is_new] = numbers.try_emplace(head_.probe(filled, tokenizer_), numbers.size());
        if (is_new) question.probes.push_back(probe->first);
        question.probe_of.push_back(probe->second);
        const auto pieces = slice(filled.ids, filled.blank);
        question.pieces.emplace_back(pieces.begin(), pieces.end());
        question.cut = question.cut || filled.cut;
      }
      if (windowing_.policy().shares_passage) question.masked = with_one_mask(example.question);
      return question;
    });
  }

  std::shared_ptr<const ClozeQuestion> prepare(const ClozeExample& example,
                                               Passages<TokenIds>& passages) const {
    ClozeQuestion question = pose(example);
    question.passage = passages.get(example.context, [&] {
      return detail::naming_example(example.id, [&] { return tokenizer_.encode(example.context).ids; });
    });
    question.windows = windowing_.windows(question.passage->size(), question.length());
    return std::make_shared<const ClozeQuestion>(std::move(question));
  }

  /// `probes`, in the groups that go through the encoder together.
  std::vector<Bundle> bundles(const ClozeQuestion& question, const std::set<std::size_t>& probes) const {
    // Each copy gathers the passage's keys, so their number and length are bounded, and memory with them.
    constexpr std::size_t most_copies = 8;
    std::vector<Bundle> all;
    std::size_t tokens = 0;
    for (const std::size_t probe : probes) {
      const std::size_t length = question.probes[probe].ids.size();
      if (all.empty() || question.masked.empty() || all.back().size() == most_copies ||
          tokens + length > 2 * windowing_.longest_question()) {
        all.emplace_back();
        tokens = 0;
      }
      all.back().push_back(probe);
      tokens += length;
    }
    return all;
  }

  /// They give one Logits for each probe of the bundle.
  std::vector<Sequence> sequences(const ClozeQuestion& question, const Bundle& bundle, std::size_t view,
                                  RandomKey sample) const {
    const PairTemplate& frame = tokenizer_.pair_template();
    const auto rows_read = [&](std::size_t probe) {
      const auto [begin, end] = question.probes[probe].read;
      return begin < end ? TokenRange{begin + frame.prefix.size(), end + frame.prefix.size()}
                         : TokenRange{0, 1};
    };
    const bool shared = !question.masked.empty();
    std::vector<Sequence> all;
    for (const TokenRange& window : question.windows_of(view)) {
      const std::size_t number = &window - question.windows.data();
      Sequence& sequence = all.emplace_back(
          Sequence::pair(frame, shared ? question.masked : question.probes[bundle.front()].ids,
                         slice(*question.passage, window)));
      sequence.read = rows_read(bundle.front());
      sequence.key = sample[shared ? question.probes.size() : bundle.front()][number];
      sequence.continues = all.size() > 1;
      for (const std::size_t probe : shared ? bundle : Bundle{})
        sequence.add_copy(frame, question.probes[probe].ids, rows_read(probe), sample[probe][number]);
    }
    return all;
  }

  /// Adds the work that leaves each of `readings` at its best view. Options with one probe share their
  /// passes.
  void find_best_views(BatchQueue& queue, const std::shared_ptr<const ClozeQuestion>& question,
                       const std::shared_ptr<Readings>& readings, RandomKey sample) const {
    std::multimap<std::size_t, OptionReading*> by_probe;
    for (OptionReading& reading : *readings) by_probe.emplace(reading.probe, &reading);
    for (const Bundle& bundle : bundles(*question, probes_of(*readings))) {
      std::vector<std::pair<std::size_t, OptionReading*>> served;  // Each with the place of its logits.
      for (std::size_t place = 0; place < bundle.size(); ++place) {
        for (auto [each, end] = by_probe.equal_range(bundle[place]); each != end; ++each)
          served.emplace_back(place, each->second);
      }
      for (std::size_t view = 0; view < question->views(); ++view) {
        queue.add(sequences(*question, bundle, view, sample), [this, question, readings, served,
                                                               view](std::span<const Logits> logits) {
          for (const auto& [place, reading] : served)
            reading->observe(view, sign() * head_.logit({logits[place], question->pieces[reading->option]}));
        });
      }
    }
  }

  static std::set<std::size_t> probes_of(const Readings& readings) {
    std::set<std::size_t> probes;
    for (const OptionReading& reading : readings) probes.insert(reading.probe);
    return probes;
  }

  /// The bytes of the passage that each view covers.
  std::vector<TextRange> places_of_views(const ClozeExample& example, const ClozeQuestion& question) const {
    const std::vector<TextRange> offsets = tokenizer_.encode(example.context).offsets;
    std::vector<TextRange> places(question.views());
    for (std::size_t view = 0; view < places.size(); ++view) {
      const TokenRange tokens{question.windows_of(view).front().begin, question.windows_of(view).back().end};
      if (tokens.begin < tokens.end)
        places[view] = {offsets[tokens.begin].begin, offsets[tokens.end - 1].end};
    }
    return places;
  }

 private:
  /// The same tokens whatever the options are.
  TokenIds with_one_mask(std::string_view question) const {
    require(tokenizer_.mask_id().has_value(), windowing_.policy().name,
            " needs a tokenizer with a mask token");
    auto [ids, blank, cut] = fill_blank(tokenizer_, question, "a", windowing_.longest_question());
    *std::prev(ids.erase(ids.begin() + blank.begin + 1, ids.begin() + blank.end)) = *tokenizer_.mask_id();
    return ids;
  }

  AnyClozeHead head_;
  Windowing windowing_;
  Tokenizer tokenizer_;
};

}  // namespace legere
