// An ensemble's result from its members' results for one example. The members' order never matters, and
// copies of one member give that member's result.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <map>
#include <numeric>
#include <set>
#include <span>
#include <tuple>
#include <vector>

#include "legere/task/cloze.hpp"
#include "legere/task/kinds.hpp"
#include "legere/task/span.hpp"

namespace legere {

/// What the members of an ensemble average.
enum class Average : std::uint8_t {
  /// For cloze, logits where the members share their head, and otherwise probabilities: logits are on one
  /// scale only under one head. For span, nothing: the most confident member answers.
  automatic,
  logits,  ///< For cloze.
  probabilities,
  votes,  ///< For span, as is the next.
  most_confident,
};
inline constexpr std::array average_names{"auto", "logits", "probabilities", "votes", "most-confident"};

/// Throws unless the rule suits the task.
inline void require_rule(Task task, Average average) {
  require(task == Task::span ? average != Average::logits : average < Average::votes, "an ensemble for ",
          name_of(task), " cannot go by ", average_names.at(static_cast<std::size_t>(average)));
}

namespace detail {

/// The same bits in any order, and exact for equal values.
inline double steady_mean(std::vector<double> values) {
  std::ranges::sort(values);
  double excess = 0;
  for (const double value : values) excess += value - values.front();
  return values.front() + excess / values.size();
}

/// ln mean(exp(x)), which a probability of 0 would make infinite.
inline double log_mean_exp(std::vector<double> values) {
  const double largest = std::ranges::max(values);
  for (double& value : values) value = std::exp(value - largest);
  return largest + std::log(steady_mean(values));
}

inline bool more_confident(const Candidate& one, const Candidate& other) {
  return std::tuple(one.confidence, one.score, other.place()) >
         std::tuple(other.confidence, other.score, one.place());
}

/// Best first, each piece of text once.
inline std::vector<Candidate> by_highest_confidence(std::span<const Answer> members) {
  std::vector<Candidate> all(members.begin(), members.end());
  for (const Answer& member : members) all.append_range(member.spans);
  std::ranges::sort(all, more_confident);
  std::set<SpanPlace> listed;
  std::erase_if(all, [&](const Candidate& span) { return !listed.insert(span.place()).second; });
  return all;
}

/// Likewise, where a member that does not list a span gives it 0. Votes, if they count, come before that.
inline std::vector<Candidate> by_mean_confidence(std::span<const Answer> members, bool count_votes) {
  struct Tally {
    std::vector<double> confidences;
    int votes = 0;
  };
  std::map<SpanPlace, Tally> tallies;
  std::vector<Candidate> all = by_highest_confidence(members);
  for (const Answer& member : members) {
    ++tallies[member.place()].votes;
    for (const Candidate& span : member.spans) tallies[span.place()].confidences.push_back(span.confidence);
    tallies[{}].confidences.push_back(member.found() ? member.no_answer_confidence : member.confidence);
  }
  if (std::ranges::all_of(all, &Candidate::found) && std::ranges::max(tallies[{}].confidences) > 0)
    all.push_back({.score = std::ranges::max(members, {}, &Answer::no_answer_score).no_answer_score});
  for (Candidate& span : all) {
    std::vector<double>& confidences = tallies[span.place()].confidences;
    confidences.resize(members.size());
    span.confidence = steady_mean(confidences);
  }
  std::ranges::sort(all, more_confident);
  if (count_votes)
    std::ranges::stable_sort(all, std::greater{},
                             [&](const Candidate& span) { return tallies[span.place()].votes; });
  return all;
}

inline void shorten_list(Choice& /*has none*/, bool /*disjoint*/, std::size_t /*top_k*/) {}

inline void shorten_list(Answer& answer, bool disjoint, std::size_t top_k) {
  if (disjoint) drop_overlapping(answer.spans);
  answer.spans.resize(std::min(top_k, answer.spans.size()));
}

}  // namespace detail

/// By averaged outputs (Wang et al. 2021, section 4.3). With probabilities, the logits are their logarithms.
inline Choice combine(const ClozeExample& example, std::span<const Choice> members,
                      Average average = Average::automatic) {
  require(!members.empty(), "an ensemble needs a member");
  require_rule(Task::cloze, average);
  const auto all = [&](const auto& holds) { return std::ranges::all_of(members, holds); };
  require(all([&](const Choice& member) { return member.scores.size() == example.options.size(); }),
          "every member must score the question's ", example.options.size(), " options");
  const bool one_head = all([&](const Choice& member) { return member.head == members.front().head; });
  const bool by_logits = average == Average::logits || (average == Average::automatic && one_head);
  const bool lower_is_better =
      by_logits && one_head && !all([](const Choice& member) { return member.logits == member.scores; });

  std::vector<double> normalisers;
  for (const Choice& member : members) normalisers.push_back(by_logits ? 0 : log_sum_exp(member.scores));
  std::vector<double> logits;
  for (std::size_t option = 0; option < example.options.size(); ++option) {
    std::vector<double> scores(members.size());
    for (std::size_t i = 0; i < members.size(); ++i) scores[i] = members[i].scores[option] - normalisers[i];
    const double score = by_logits ? detail::steady_mean(scores) : detail::log_mean_exp(scores);
    logits.push_back(lower_is_better ? -score : score);
  }
  Choice choice = Choice::from_logits(example.options, logits, !lower_is_better);
  choice.question_cut = std::ranges::any_of(members, &Choice::question_cut);
  choice.head = by_logits && one_head ? members.front().head : "";
  return choice;
}

/// The most confident member's answer (Bachina et al. 2021, section 4); or the span with the highest mean
/// confidence; or that with the most votes. Spans are compared by their place in the text, so the members
/// need not share a tokenizer.
inline Answer combine(const SpanExample& /*example*/, std::span<const Answer> members,
                      Average average = Average::automatic) {
  require(!members.empty(), "an ensemble needs a member");
  require_rule(Task::span, average);
  const bool pooled = average == Average::probabilities || average == Average::votes;
  Answer answer;
  answer.spans = pooled ? detail::by_mean_confidence(members, average == Average::votes)
                        : detail::by_highest_confidence(members);
  static_cast<Candidate&>(answer) = answer.spans.front();
  answer.question_cut = std::ranges::any_of(members, &Answer::question_cut);
  std::vector<double> scores, confidences;
  std::size_t top_k = 0;
  for (const Answer& member : members) {
    scores.push_back(member.no_answer_score);
    confidences.push_back(member.no_answer_confidence);
    top_k = std::max(top_k, member.spans.size());
  }
  answer.no_answer_score = detail::steady_mean(scores);
  answer.no_answer_confidence = detail::steady_mean(confidences);
  std::erase_if(answer.spans, [](const Candidate& span) { return !span.found(); });
  detail::shorten_list(answer, false, top_k);
  return answer;
}

/// `members[m][i]` is member m's result for `examples[i]`. With `disjoint`, a listed span that overlaps a
/// better one, as another member's may, is dropped. At most `top_k` stay.
template <class Examples, class Result>
std::vector<Result> combine_all(const Examples& examples, const std::vector<std::vector<Result>>& members,
                                Average average = Average::automatic, bool disjoint = false,
                                std::size_t top_k = std::numeric_limits<std::size_t>::max()) {
  for (const auto& member : members)
    require(member.size() == examples.size(), member.size(), " results for ", examples.size(), " examples");
  std::vector<Result> combined;
  std::vector<Result> row(members.size());
  for (std::size_t i = 0; i < examples.size(); ++i) {
    for (std::size_t m = 0; m < members.size(); ++m) row[m] = members[m][i];
    const auto failed = std::ranges::find_if(row, [](const Result& result) { return !result.error.empty(); });
    combined.push_back(failed != row.end() ? *failed : combine(examples[i], row, average));
    detail::shorten_list(combined.back(), disjoint, top_k);
  }
  return combined;
}

/// The positions of the `count` highest dev scores, best first (Wang et al. 2021, section 4.3).
inline std::vector<std::size_t> best_members(std::span<const double> scores, std::size_t count) {
  require(count >= 1 && count <= scores.size(), "cannot choose the best ", count, " of ", scores.size(),
          " members");
  std::vector<std::size_t> order(scores.size());
  std::ranges::iota(order, 0UZ);
  std::ranges::stable_sort(order, std::greater{}, [&](std::size_t member) { return scores[member]; });
  order.resize(count);
  return order;
}

}  // namespace legere
