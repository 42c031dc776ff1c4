// The one span decoder, for evaluation in training, the library and the program.
//
// It is exact: of all spans from s to e that lie in one window, are at most the longest allowed and start and
// end where answers may, it keeps the best by the raw score  start_s + end_e.  Raw scores compare across
// windows, which a softmax for each window would not. A piece of text counts once, at its best score.
// "No answer" scores  start_0 + end_0  in the window where that is least.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "legere/pipeline/tokenized_passage.hpp"
#include "legere/task/softmax.hpp"
#include "legere/task/span.hpp"

namespace legere {

/// Takes one question's windows one at a time, in memory that does not grow with their number.
class SpanDecoder {
 public:
  struct Rules {
    std::size_t max_answer_length = 64;
    bool no_answer = false;
    std::size_t top_k = 1;
    bool disjoint = false;  ///< Each of the top k is the best that overlaps none before it.
  };

  SpanDecoder(std::shared_ptr<const TokenizedPassage> passage, const Rules& rules)
      : passage_(std::move(passage)), rules_(rules), capacity_(std::max(candidates_needed(rules), rivals)) {}

  /// `logits` is [sequence length, 2], and the window's first token is its row `first_row`.
  void add_window(const Logits& logits, TokenRange window, std::size_t first_row) {
    null_score_ = std::min(null_score_, logits.row(0)[0] + logits.row(0)[1]);
    const auto& tokens = passage_->tokens();
    const auto row = [&](std::size_t token) { return logits.row(first_row + token - window.begin); };
    for (std::size_t start = window.begin; start < window.end; ++start) {
      if (!tokens[start].may_start) continue;
      const double start_logit = row(start)[0];
      const std::size_t limit = std::min(window.end, start + rules_.max_answer_length);
      for (std::size_t end = start; end < limit; ++end) {
        const double score = start_logit + row(end)[1];
        if (score >= threshold_ && tokens[end].may_end)
          keep({score, {tokens[start].bytes.begin, tokens[end].bytes.end}});
      }
    }
  }

  Answer finish() const {
    // "No answer" always takes part, so that a lone candidate is not certain for being alone.
    std::vector<double> scores{null_score_};
    for (auto span = best_.begin(); span != best_.end() && scores.size() <= rivals; ++span)
      scores.push_back(span->score);
    const double total = log_sum_exp(scores);

    std::vector<TextRange> bytes;
    DisjointRanges listed;
    for (auto span = best_.begin(); span != best_.end() && bytes.size() < rules_.top_k; ++span) {
      if (!rules_.disjoint || listed.admit(span->bytes)) bytes.push_back(span->bytes);
    }
    const std::vector<TextRange> code_points = to_code_points(passage_->text(), bytes);

    Answer answer;
    for (std::size_t i = 0; i < bytes.size(); ++i) {
      const double score = scores_.at(bytes[i]);
      answer.spans.push_back({std::string(passage_->text().substr(bytes[i].begin, bytes[i].size())),
                              code_points[i].begin, code_points[i].end, bytes[i], score,
                              std::exp(score - total)});
    }
    const bool abstains = best_.empty() || (rules_.no_answer && null_score_ > best_.begin()->score);
    static_cast<Candidate&>(answer) =
        abstains ? Candidate{.score = null_score_, .confidence = std::exp(null_score_ - total)}
                 : answer.spans.front();
    return answer;
  }

 private:
  /// The spans among which confidence is shared.
  static constexpr std::size_t rivals = 20;

  /// A span of up to L tokens overlaps fewer than 2 L² others. The margin is for tokens that share a
  /// character.
  static std::size_t candidates_needed(const Rules& rules) {
    if (!rules.disjoint) return rules.top_k;
    const double overlapped = 2 * std::pow(rules.max_answer_length + 4.0, 2);
    return static_cast<std::size_t>(std::min(1 + (rules.top_k - 1) * overlapped, 1e18));
  }

  struct Scored {
    double score;
    TextRange bytes;

    /// Best first; among equals, the earlier and then the shorter.
    bool operator<(const Scored& other) const {
      return score != other.score ? score > other.score : bytes < other.bytes;
    }
  };

  void keep(const Scored& span) {
    const auto [known, is_new] = scores_.try_emplace(span.bytes, span.score);
    if (!is_new) {
      if (known->second >= span.score) return;
      best_.erase({std::exchange(known->second, span.score), span.bytes});
    }
    best_.insert(span);
    if (best_.size() > capacity_) scores_.erase(best_.extract(std::prev(best_.end())).value().bytes);
    if (best_.size() == capacity_) threshold_ = best_.rbegin()->score;
  }

  std::shared_ptr<const TokenizedPassage> passage_;
  Rules rules_;
  std::size_t capacity_;
  std::set<Scored> best_;
  std::map<TextRange, double> scores_;  ///< Of the spans in `best_`.
  double threshold_ = -std::numeric_limits<double>::infinity();
  double null_score_ = std::numeric_limits<double>::infinity();
};

}  // namespace legere
