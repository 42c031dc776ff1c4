// Training samples for the cloze task. A lesson is a group of options that share one loss.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "legere/pipeline/cloze_reader.hpp"

namespace legere {

class ClozeLessons {
 public:
  /// The set refers to `reader`, which must outlive it.
  static TrainingSet training_set(const ClozeReader& reader, std::span<const ClozeExample> examples,
                                  const LossFunction& loss) {
    const auto lessons = std::make_shared<ClozeLessons>(reader, loss);
    TrainingSet set;
    Passages<TokenIds> passages(examples);
    for (std::size_t i = 0; i < examples.size(); ++i) lessons->add(examples[i], i, passages, set);
    set.build = [lessons](std::span<const std::size_t> numbers, BatchQueue& scout) {
      return lessons->build(numbers, scout);
    };
    return set;
  }

  ClozeLessons(const ClozeReader& reader, LossFunction loss) : reader_(&reader), loss_(std::move(loss)) {}

 private:
  using Readings = ClozeReader::Readings;

  struct Lesson {
    std::shared_ptr<const ClozeQuestion> question;
    Readings readings;
    std::size_t gold;
    bool seeks_best_view;
  };

  Readings readings_of(const ClozeQuestion& question, const OptionGroup& group, std::size_t view) const {
    const auto rows = [&](std::size_t option) {
      return question.probes[question.probe_of[option]].read.size();
    };
    const std::size_t longest = std::ranges::max(group, {}, rows);
    Readings readings;
    for (const std::size_t option : group)
      readings.push_back(
          {option, question.probe_of[reader_->head().shares_longest_probe ? longest : option], view});
    return readings;
  }

  void add(const ClozeExample& example, std::size_t position, Passages<TokenIds>& passages,
           TrainingSet& set) {
    const auto question = reader_->prepare(example, passages);
    const std::size_t gold = *example.label;
    require(gold < example.options.size(), "example \"", example.id, "\": the label is ", gold,
            ", but there are ", example.options.size(), " options, counted from 0");
    const bool labels_each_view = reader_->windowing().policy().o2u.has_value();
    for (const OptionGroup& group : reader_->head().samples(example.options.size(), gold)) {
      for (std::size_t view = 0; view < (labels_each_view ? question->views() : 1); ++view) {
        lessons_.push_back({question, readings_of(*question, group, view), gold,
                            !labels_each_view && question->views() > 1});
        set.origins.push_back({.example = position,
                               .option = group.size() == 1 ? std::optional(group.front()) : std::nullopt,
                               .window = view,
                               .windows = question->windows.size(),
                               .gold = std::ranges::count(group, gold) > 0});
        measure(lessons_.back(), set);
      }
    }
  }

  /// A forward pass alone costs a third.
  void measure(const Lesson& lesson, TrainingSet& set) const {
    const ClozeQuestion& question = *lesson.question;
    std::set<std::size_t> probes;
    for (const OptionReading& reading : lesson.readings) probes.insert(reading.probe);
    const auto count = [&](std::span<const TokenRange> windows) {
      Index tokens = 0;
      for (const std::size_t probe : probes) {
        for (const TokenRange window : windows) {
          const Index length = reader_->sequence_length(question, probe, window);
          set.longest_sequence = std::max(set.longest_sequence, length);
          tokens += length;
        }
      }
      return tokens;
    };
    set.origins.back().tokens = count(question.windows_of(lesson.readings.front().view)) +
                                (lesson.seeks_best_view ? count(question.windows) / 3 : 0);
  }

  /// Only an option's best window has a gradient. Finding it first, by forward passes alone, keeps a sample
  /// small however long its passage is.
  std::vector<Sample> build(std::span<const std::size_t> numbers, BatchQueue& scout) const {
    std::vector<std::shared_ptr<Readings>> readings;
    for (const std::size_t number : numbers) {
      const Lesson& lesson = lessons_[number];
      readings.push_back(std::make_shared<Readings>(lesson.readings));
      if (lesson.seeks_best_view)
        reader_->find_best_views(scout, lesson.question, readings.back(), RandomKey{number});
    }
    scout.flush();
    std::vector<Sample> samples;
    samples.reserve(numbers.size());
    for (std::size_t i = 0; i < numbers.size(); ++i)
      samples.push_back(sample(lessons_[numbers[i]], *readings[i], RandomKey{numbers[i]}));
    return samples;
  }

  Sample sample(const Lesson& lesson, const Readings& readings, RandomKey key) const {
    Sample result;
    std::map<std::pair<std::size_t, std::size_t>, std::size_t> passes;  // By probe and view.
    std::vector<std::size_t> pass_of;
    for (const OptionReading& reading : readings) {
      const auto [pass, is_new] = passes.try_emplace({reading.probe, reading.view}, passes.size());
      pass_of.push_back(pass->second);
      if (!is_new) continue;
      std::ranges::move(reader_->sequences(*lesson.question, reading.probe, reading.view, key),
                        std::back_inserter(result.sequences));
    }
    result.loss = [this, &lesson, pass_of](std::span<const Logits> logits) {
      std::vector<OptionOutput> group;
      for (std::size_t i = 0; i < pass_of.size(); ++i) {
        const std::size_t option = lesson.readings[i].option;
        group.push_back({logits[pass_of[i]], lesson.question->pieces[option], option == lesson.gold});
      }
      return reader_->head().loss(group, loss_);
    };
    return result;
  }

  const ClozeReader* reader_;
  LossFunction loss_;
  std::vector<Lesson> lessons_;
};

}  // namespace legere
