// An ensemble's result from its members' results for one example. The members' order never matters, and
// copies of one member give that member's result.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <set>
#include <span>
#include <tuple>
#include <vector>

#include "legere/task/cloze.hpp"
#include "legere/task/span.hpp"

namespace legere {

/// What the members of a cloze ensemble average. Logits are on one scale only under one head, so `automatic`
/// is logits where the members share their head, and otherwise probabilities.
enum class Average : std::uint8_t { automatic, logits, probabilities };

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
  return std::tie(one.confidence, one.score, other.bytes) >
         std::tie(other.confidence, other.score, one.bytes);
}

inline void drop_overlapping_spans(Choice& /*has none*/) {}

inline void drop_overlapping_spans(Answer& answer) {
  DisjointRanges listed;
  std::erase_if(answer.spans, [&](const Candidate& span) { return !listed.admit(span.bytes); });
}

}  // namespace detail

/// By averaged outputs (Wang et al. 2021, section 4.3). With probabilities, the logits are their logarithms.
inline Choice combine(const ClozeExample& example, std::span<const Choice> members,
                      Average average = Average::automatic) {
  require(!members.empty(), "an ensemble needs a member");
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

/// The most confident member's answer (Bachina et al. 2021, section 4). Spans are compared by their place in
/// the text, so the members need not share a tokenizer.
inline Answer combine(const SpanExample& /*example*/, std::span<const Answer> members,
                      Average /*for cloze*/ = {}) {
  require(!members.empty(), "an ensemble needs a member");
  Answer answer;
  static_cast<Candidate&>(answer) = *std::ranges::min_element(members, detail::more_confident);
  answer.question_cut = std::ranges::any_of(members, &Answer::question_cut);
  std::size_t top_k = 0;
  for (const Answer& member : members) {
    answer.spans.insert(answer.spans.end(), member.spans.begin(), member.spans.end());
    top_k = std::max(top_k, member.spans.size());
  }
  std::ranges::sort(answer.spans, detail::more_confident);
  std::set<TextRange> listed;
  std::erase_if(answer.spans, [&](const Candidate& span) { return !listed.insert(span.bytes).second; });
  answer.spans.resize(std::min(top_k, answer.spans.size()));
  return answer;
}

/// `members[m][i]` is member m's result for `examples[i]`. With `disjoint`, a listed span that overlaps a
/// better one, as another member's may, is dropped.
template <class Examples, class Result>
std::vector<Result> combine_all(const Examples& examples, const std::vector<std::vector<Result>>& members,
                                Average average = Average::automatic, bool disjoint = false) {
  for (const auto& member : members)
    require(member.size() == examples.size(), member.size(), " results for ", examples.size(), " examples");
  std::vector<Result> combined;
  std::vector<Result> row(members.size());
  for (std::size_t i = 0; i < examples.size(); ++i) {
    for (std::size_t m = 0; m < members.size(); ++m) row[m] = members[m][i];
    const auto failed = std::ranges::find_if(row, [](const Result& result) { return !result.error.empty(); });
    combined.push_back(failed != row.end() ? *failed : combine(examples[i], row, average));
    if (disjoint) detail::drop_overlapping_spans(combined.back());
  }
  return combined;
}

/// The positions of the `count` highest dev scores, best first (Wang et al. 2021, section 4.3).
inline std::vector<std::size_t> best_members(std::span<const double> scores, std::size_t count) {
  require(count >= 1 && count <= scores.size(), "cannot choose the best ", count, " of ", scores.size(),
          " members");
  std::vector<std::size_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](std::size_t member) { return scores[member]; });
  order.resize(count);
  return order;
}

}  // namespace legere
