// From a cloze question to the sequences that the encoder reads, and from their logits to each option's
// score.
//
// A view is what gives an option one logit: a window, or under a policy that fuses windows, all of them.
#pragma once

#include <algorithm>
#include <limits>
#include <map>
#include <memory>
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

  std::size_t longest_probe() const {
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
};

class ClozeReader {
 public:
  using Readings = std::vector<OptionReading>;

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
      return question;
    });
  }

  std::shared_ptr<const ClozeQuestion> prepare(const ClozeExample& example,
                                               Passages<TokenIds>& passages) const {
    ClozeQuestion question = pose(example);
    question.passage = passages.get(example.context, [&] {
      return detail::naming_example(example.id, [&] { return tokenizer_.encode(example.context).ids; });
    });
    // Sized for the longest option, so that all options see the same fragments.
    question.windows = windowing_.windows(question.passage->size(), question.longest_probe());
    return std::make_shared<const ClozeQuestion>(std::move(question));
  }

  Index sequence_length(const ClozeQuestion& question, std::size_t probe, TokenRange window) const {
    return static_cast<Index>(Sequence::control_tokens(tokenizer_.pair_template()) +
                              question.probes[probe].ids.size() + window.size());
  }

  std::vector<Sequence> sequences(const ClozeQuestion& question, std::size_t probe, std::size_t view,
                                  RandomKey sample) const {
    const PairTemplate& frame = tokenizer_.pair_template();
    const auto& [ids, read] = question.probes[probe];
    const std::size_t shift = frame.prefix.size();
    std::vector<Sequence> all;
    for (const TokenRange& window : question.windows_of(view)) {
      Sequence& sequence = all.emplace_back(Sequence::pair(frame, ids, slice(*question.passage, window)));
      sequence.read = read.size() > 0 ? TokenRange{read.begin + shift, read.end + shift} : TokenRange{0, 1};
      sequence.key = sample[probe][&window - question.windows.data()];
      sequence.continues = all.size() > 1;
    }
    return all;
  }

  /// Adds the work that leaves each of `readings` at its best view. Options with one probe share their
  /// passes.
  void find_best_views(BatchQueue& queue, const std::shared_ptr<const ClozeQuestion>& question,
                       const std::shared_ptr<Readings>& readings, RandomKey sample) const {
    std::map<std::size_t, std::vector<OptionReading*>> served_by_probe;
    for (OptionReading& reading : *readings) served_by_probe[reading.probe].push_back(&reading);
    for (const auto& [probe, served] : served_by_probe) {
      for (std::size_t view = 0; view < question->views(); ++view) {
        queue.add(sequences(*question, probe, view, sample), [this, question, readings, served = served,
                                                              view](std::span<const Logits> logits) {
          for (OptionReading* reading : served) {
            const double score = sign() * head_.logit({logits.front(), question->pieces[reading->option]});
            if (score > reading->score) *reading = {reading->option, reading->probe, view, score};
          }
        });
      }
    }
  }

 private:
  AnyClozeHead head_;
  Windowing windowing_;
  Tokenizer tokenizer_;
};

}  // namespace legere
