// Pipelines of one task, whatever their other policies, answering as one.
//
//     const Ensemble readers(Pipeline<Roberta<>, Span>::load("a"), Pipeline<Albert<>, Span>::load("b"));
#pragma once

#include <filesystem>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "legere/pipeline/combine.hpp"
#include "legere/pipeline/engine.hpp"

namespace legere {

/// The results of `count` members as one. `predict(member, options)` gives those of each.
template <class Examples, class Predict>
auto predict_together(const Examples& examples, std::size_t count, Average average,
                      const PredictOptions& options, const Predict& predict) {
  PredictOptions for_members = options;
  if (average == Average::probabilities || average == Average::votes) {
    // A span's mean confidence needs each member's whole list.
    for_members.top_k = options.top_k < 1 ? options.top_k : std::max<int>(options.top_k, Calibration::rivals);
    for_members.disjoint = false;
  }
  std::vector<decltype(predict(0, options))> results;
  results.reserve(count);
  for (std::size_t member = 0; member < count; ++member) results.push_back(predict(member, for_members));
  return combine_all(examples, results, average, options.disjoint, options.top_k);
}

/// A member is a pipeline, or an ensemble, whose members it then takes as its own.
template <class First, class... Others>
class Ensemble {
 public:
  using Member = typename First::Member;
  using Example = typename Member::Example;
  using Result = typename Member::Result;
  using Metrics = typename Member::Metrics;
  static_assert((std::is_same_v<Member, typename Others::Member> && ...),
                "The members of an ensemble must all be for cloze, or all for span.");

  explicit Ensemble(const First& first, const Others&... others) {
    add(first);
    (add(others), ...);
  }

  /// Any number of one type, such as the models of k folds.
  explicit Ensemble(const std::vector<First>& members) {
    require(!members.empty(), "an ensemble needs a member");
    for (const First& member : members) add(member);
  }

  /// A folder or hub id for each member, with the settings that it was saved with.
  static Ensemble load(const std::filesystem::path& first,
                       const std::conditional_t<true, std::filesystem::path, Others>&... others) {
    return Ensemble(First::load(first), Others::load(others)...);
  }

  const std::vector<Member>& members() const { return members_; }

  Ensemble averaging(Average average) const {
    require_rule(std::is_same_v<Result, Answer> ? Task::span : Task::cloze, average);
    Ensemble changed = *this;
    changed.average_ = average;
    return changed;
  }

  /// The `count` members that score highest on `dev`.
  Ensemble best(std::size_t count, std::span<const Example> dev, const PredictOptions& options = {}) const {
    std::vector<double> scores;
    scores.reserve(members_.size());
    for (const Member& member : members_)
      scores.push_back(member.evaluate(dev, options).measures().back().value);
    Ensemble chosen = *this;
    chosen.members_.clear();
    for (const std::size_t member : best_members(scores, count)) chosen.add(members_[member]);
    return chosen;
  }

  Result predict(const Example& example, const PredictOptions& options = {}) const {
    return std::move(predict(std::span(&example, 1), options).front());
  }

  std::vector<Result> predict(std::span<const Example> examples, const PredictOptions& options = {}) const {
    return predict_together(examples, members_.size(), average_, options,
                            [&](std::size_t member, const PredictOptions& own) {
                              return members_[member].predict(examples, own);
                            });
  }

  Metrics evaluate(std::span<const Example> examples, const PredictOptions& options = {}) const {
    require_labels(examples);
    return Member::score(examples, predict(examples, options));
  }

 private:
  void add(const Member& member) { members_.push_back(member); }

  template <class... Inner>
  void add(const Ensemble<Inner...>& inner) {
    for (const Member& member : inner.members()) add(member);
  }

  std::vector<Member> members_;
  Average average_ = Average::automatic;
};

}  // namespace legere
