// Training samples for the cloze task. A lesson is a group of options that share one loss; or, where the
// options share the passage, all of a question's groups, with the mean of their losses.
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
    Readings readings;  ///< Of one group after another.
    std::vector<std::size_t> group_sizes;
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
    require(gold < example.options.size(), "example ", detail::in_quotes(example.id), ": the label is ", gold,
            ", but there are ", example.options.size(), " options, counted from 0");
    const bool labels_each_view = reader_->windowing().policy().o2u.has_value();
    const std::vector<OptionGroup> all = reader_->head().samples(example.options.size(), gold);
    const std::size_t each = question->masked.empty() ? 1 : all.size();
    for (std::size_t first = 0; first < all.size(); first += each) {
      for (std::size_t view = 0; view < (labels_each_view ? question->views() : 1); ++view) {
        Lesson& lesson =
            lessons_.emplace_back(Lesson{question, {}, {}, gold, !labels_each_view && question->views() > 1});
        for (const OptionGroup& group : std::span(all).subspan(first, each)) {
          std::ranges::copy(readings_of(*question, group, view), std::back_inserter(lesson.readings));
          lesson.group_sizes.push_back(group.size());
        }
        const Readings& readings = lesson.readings;
        set.origins.push_back(
            {.example = position,
             .option = readings.size() == 1 ? std::optional(readings[0].option) : std::nullopt,
             .window = view,
             .windows = question->windows.size(),
             .gold = std::ranges::contains(readings, gold, &OptionReading::option),
             .batch_share = each});
        measure(lesson, set);
      }
    }
  }

  /// A forward pass alone costs a third.
  void measure(const Lesson& lesson, TrainingSet& set) const {
    const ClozeQuestion& question = *lesson.question;
    const auto bundles = reader_->bundles(question, ClozeReader::probes_of(lesson.readings));
    const auto count = [&](std::size_t view) {
      Index tokens = 0;
      for (const ClozeReader::Bundle& bundle : bundles) {
        for (const Sequence& sequence : reader_->sequences(question, bundle, view, {})) {
          set.longest_sequence = std::max(set.longest_sequence, std::ssize(sequence.ids));
          set.most_copies = std::max(set.most_copies, std::ssize(sequence.copies));
          tokens += std::ssize(sequence.ids);
        }
      }
      return tokens;
    };
    Index scouted = 0;
    for (std::size_t view = 0; lesson.seeks_best_view && view < question.views(); ++view)
      scouted += count(view);
    set.origins.back().tokens = count(lesson.readings.front().view) + scouted / 3;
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
    std::map<std::size_t, std::set<std::size_t>> probes_by_view;
    for (const OptionReading& reading : readings) probes_by_view[reading.view].insert(reading.probe);
    Sample result;
    std::map<std::pair<std::size_t, std::size_t>, std::size_t> places;  // Of the logits, by view and probe.
    for (const auto& [view, probes] : probes_by_view) {
      for (const std::size_t probe : probes) places.try_emplace({view, probe}, places.size());
      for (const ClozeReader::Bundle& bundle : reader_->bundles(*lesson.question, probes))
        std::ranges::move(reader_->sequences(*lesson.question, bundle, view, key),
                          std::back_inserter(result.sequences));
    }
    std::vector<std::size_t> place_of;
    for (const OptionReading& reading : readings)
      place_of.push_back(places.at({reading.view, reading.probe}));
    result.loss = [this, &lesson, place_of](std::span<const Logits> logits) {
      return loss(lesson, place_of, logits);
    };
    return result;
  }

  double loss(const Lesson& lesson, std::span<const std::size_t> place_of,
              std::span<const Logits> logits) const {
    std::vector<OptionOutput> outputs;
    for (std::size_t i = 0; i < place_of.size(); ++i) {
      const std::size_t option = lesson.readings[i].option;
      outputs.push_back({logits[place_of[i]], lesson.question->pieces[option], option == lesson.gold});
    }
    double total = 0;
    for (std::span rest(outputs); const std::size_t size : lesson.group_sizes) {
      total += reader_->head().loss(rest.first(size), loss_);
      rest = rest.subspan(size);
    }
    const auto groups = static_cast<double>(lesson.group_sizes.size());
    for (const Logits& each : groups > 1 ? logits : logits.first(0)) {
      for (double& slope : each.gradient) slope /= groups;
    }
    return total / groups;
  }

  const ClozeReader* reader_;
  LossFunction loss_;
  std::vector<Lesson> lessons_;
};

}  // namespace legere
