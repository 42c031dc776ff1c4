// The one span decoder, for evaluation in training, the library and the program.
//
// It is exact: of all spans from s to e that lie in one window, are at most the longest allowed and start and
// end where answers may, it keeps the best by the raw score  start_s + end_e.  Raw scores compare across
// windows and documents, which a softmax for each window would not. A piece of text counts once, at its best
// score. "No answer" scores  start_0 + end_0  in the window where that is least.
// Under boundaries, start_s and end_e each pool the logits of their piece.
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
#include "legere/task/calibration.hpp"

namespace legere {

/// Takes one question's windows one at a time, in memory that does not grow with their number.
class SpanDecoder {
 public:
  struct Rules {
    std::size_t max_answer_length = 64;
    bool no_answer = false;
    std::size_t top_k = 1;
    bool disjoint = false;  ///< Each of the top k is the best that overlaps none before it.
    Calibration calibration{};
  };

  SpanDecoder(TokenizedDocuments documents, const Rules& rules)
      : documents_(std::move(documents)),
        rules_(rules),
        capacity_(std::max(candidates_needed(rules), Calibration::rivals)) {}

  /// `logits` is [sequence length, 2], and the window's first token is its row `first_row`.
  void add_window(const Logits& logits, DocumentWindow in, std::size_t first_row) {
    null_score_ = std::min(null_score_, no_answer_score(logits));
    const TokenRange window = in.tokens;
    const auto& tokens = documents_[in.document]->tokens();
    const auto logit = [&](std::size_t token, std::size_t side) {
      return pooled_logit(
          logits, in.rows_of(documents_[in.document]->speaking_for(token, side, window), first_row), side);
    };
    std::vector<double> end_logits(window.size());
    for (std::size_t end = window.begin; end < window.end; ++end) {
      if (tokens[end].may_end) end_logits[end - window.begin] = logit(end, 1);
    }
    for (std::size_t start = window.begin; start < window.end; ++start) {
      if (!tokens[start].may_start) continue;
      const double start_logit = logit(start, 0);
      const std::size_t limit = std::min(window.end, start + rules_.max_answer_length);
      for (std::size_t end = start; end < limit; ++end) {
        const double score = start_logit + end_logits[end - window.begin];
        if (score >= threshold_ && tokens[end].may_end)
          keep({score, {in.document, {tokens[start].bytes.begin, tokens[end].bytes.end}}});
      }
    }
  }

  Answer finish() const {
    Answer answer;
    answer.no_answer_score = null_score_;
    for (const auto& [score, place] : best_)
      answer.spans.push_back({.bytes = place.bytes, .score = score, .document = place.document});
    rules_.calibration.apply(answer, rules_.no_answer);
    if (rules_.disjoint) drop_overlapping(answer.spans);
    answer.spans.resize(std::min(answer.spans.size(), rules_.top_k));
    answer.spans.shrink_to_fit();
    add_texts(answer.spans);
    if (answer.bytes.size() > 0) static_cast<Candidate&>(answer) = answer.spans.front();
    return answer;
  }

 private:
  void add_texts(std::vector<Candidate>& spans) const {
    std::map<std::size_t, std::vector<Candidate*>> by_document;
    for (Candidate& span : spans) by_document[span.document].push_back(&span);
    for (const auto& [document, own] : by_document) {
      const std::string_view text = documents_[document]->text();
      std::vector<TextRange> bytes(own.size());
      std::ranges::transform(own, bytes.begin(), &Candidate::bytes);
      const std::vector<TextRange> code_points = to_code_points(text, bytes);
      for (std::size_t i = 0; i < own.size(); ++i) {
        own[i]->text = text.substr(bytes[i].begin, bytes[i].size());
        own[i]->start = code_points[i].begin;
        own[i]->end = code_points[i].end;
      }
    }
  }

  /// A span of up to L tokens overlaps fewer than 2 L² others. The margin is for tokens that share a
  /// character.
  static std::size_t candidates_needed(const Rules& rules) {
    if (!rules.disjoint) return rules.top_k;
    const double overlapped = 2 * std::pow(rules.max_answer_length + 4.0, 2);
    return static_cast<std::size_t>(std::min(1 + (rules.top_k - 1) * overlapped, 1e18));
  }

  struct Scored {
    double score;
    SpanPlace place;

    /// Best first; among equals, the earlier and then the shorter.
    bool operator<(const Scored& other) const {
      return score != other.score ? score > other.score : place < other.place;
    }
  };

  void keep(const Scored& span) {
    const auto [known, is_new] = scores_.try_emplace(span.place, span.score);
    if (!is_new) {
      if (known->second >= span.score) return;
      best_.erase({std::exchange(known->second, span.score), span.place});
    }
    best_.insert(span);
    if (best_.size() > capacity_) scores_.erase(best_.extract(std::prev(best_.end())).value().place);
    if (best_.size() == capacity_) threshold_ = best_.rbegin()->score;
  }

  TokenizedDocuments documents_;
  Rules rules_;
  std::size_t capacity_;
  std::set<Scored> best_;
  std::map<SpanPlace, double> scores_;  ///< Of the spans in `best_`.
  double threshold_ = -std::numeric_limits<double>::infinity();
  double null_score_ = std::numeric_limits<double>::infinity();
};

}  // namespace legere
