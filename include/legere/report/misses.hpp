// Why an answer was wrong, and the miss laid out for a person to read.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "legere/data/dialogue.hpp"
#include "legere/data/labels.hpp"
#include "legere/report/markup.hpp"
#include "legere/task/cloze.hpp"
#include "legere/task/span.hpp"
#include "legere/text/words.hpp"

namespace legere::reporting {

using markup::in_html;

enum class Cause : std::uint8_t {
  out_of_reach,    ///< No model could be right within the windows, the boundaries and the answer limit.
  wrong_boundary,  ///< The answer overlaps a gold one.
  wrong_place,
  abstained,
  should_abstain,
  wrong_option,
};
inline constexpr std::array cause_names{"out of reach", "wrong boundary", "wrong place",
                                        "abstained",    "should abstain", "wrong option"};

/// Where a gold answer stands; without a start that fits, its first occurrence that ends after byte `from`.
inline std::optional<TextRange> place_of(std::string_view text, const GoldAnswer& gold,
                                         std::size_t from = 0) {
  const std::size_t begin =
      gold.start && detail::fits(text, gold)
          ? detail::byte_after_code_points(text, *gold.start)
          : detail::find_answer(text, gold.text,
                                std::min(text.size(), from - std::min(from, gold.text.size() - 1)));
  if (begin == std::string_view::npos || gold.text.empty()) return std::nullopt;
  return trim(text, {begin, begin + gold.text.size()});
}

/// The gold answer that `answer` overlaps, if any.
inline std::optional<TextRange> overlapped_gold(const SpanExample& example, const Answer& answer) {
  if (!answer.found() || answer.document > 0) return std::nullopt;
  for (const GoldAnswer& gold : *example.answers) {
    const std::optional<TextRange> place = place_of(example.context, gold, answer.bytes.begin);
    if (place && place->begin < answer.bytes.end && answer.bytes.begin < place->end) return place;
  }
  return std::nullopt;
}

inline Cause cause_of(const SpanExample& example, const Answer& answer, bool within_reach) {
  if (example.answers->empty()) return Cause::should_abstain;
  const auto stands = [&](const GoldAnswer& gold) { return place_of(example.context, gold).has_value(); };
  if (!within_reach || std::ranges::none_of(*example.answers, stands)) return Cause::out_of_reach;
  if (!answer.found()) return Cause::abstained;
  return overlapped_gold(example, answer) ? Cause::wrong_boundary : Cause::wrong_place;
}

inline Cause cause_of(const ClozeExample& /*example*/, const Choice& /*choice*/, bool within_reach) {
  return within_reach ? Cause::wrong_option : Cause::out_of_reach;
}

/// What the page's heading and the CSV say of one result.
struct Verdict {
  std::string question{};
  std::string gold{};
  std::string predicted{};
  double confidence = 0;
};

inline Verdict verdict_of(const SpanExample& example, const Answer& answer) {
  return {question_of(example).text, example.answers->empty() ? "" : example.answers->front().text,
          answer.text, answer.confidence};
}

inline Verdict verdict_of(const ClozeExample& example, const Choice& choice) {
  return {example.question, example.options.at(*example.label), choice.option,
          choice.probabilities.at(choice.index)};
}

/// A stretch of text, less its middle if it is long. Its start and its end are each kept on request.
inline std::string excerpt(std::string_view text, bool keeps_start, bool keeps_end,
                           std::size_t margin = 160) {
  if (text.size() <= (keeps_start && keeps_end ? 3 : 2) * margin) return in_html(text);
  std::size_t head = keeps_start ? margin : 0;
  std::size_t tail = text.size() - (keeps_end ? margin : 0);
  while (head > 0 && !is_word_boundary(text, head)) --head;
  while (tail < text.size() && !is_word_boundary(text, tail)) ++tail;
  return in_html(text.substr(0, head)) + R"(<span class="cut"> […] </span>)" + in_html(text.substr(tail));
}

/// An empty range marks nothing.
inline std::string marked_passage(std::string_view text, TextRange gold, TextRange predicted) {
  std::set<std::size_t> cuts{0, gold.begin, gold.end, predicted.begin, predicted.end, text.size()};
  std::string html;
  for (auto end = std::next(cuts.begin()); end != cuts.end(); ++end) {
    const std::size_t begin = *std::prev(end);
    const auto in = [&](TextRange range) { return range.begin <= begin && *end <= range.end; };
    const std::string_view piece = text.substr(begin, *end - begin);
    html += in(gold) || in(predicted)
                ? concat(R"(<mark class=")", in(gold) ? "gold " : "", in(predicted) ? "predicted" : "",
                         R"(">)", excerpt(piece, true, true, 1000), "</mark>")
                : excerpt(piece, begin > 0 || *end == text.size(), *end < text.size());
  }
  return "<blockquote>" + html + "</blockquote>";
}

inline std::string evidence(const SpanExample& example, const Answer& answer) {
  std::optional<TextRange> gold = overlapped_gold(example, answer);
  for (const GoldAnswer& each : *example.answers) gold = gold ? gold : place_of(example.context, each);
  std::string html = marked_passage(example.context, gold.value_or(TextRange{}),
                                    answer.document == 0 ? answer.bytes : TextRange{});
  if (answer.document > 0) html += marked_passage(document_of(example, answer.document), {}, answer.bytes);
  if (!gold && !example.answers->empty())
    html += concat(R"(<p>Not in the passage: <mark class="gold">)",
                   excerpt(example.answers->front().text, true, true), "</mark></p>");
  return html;
}

/// Each option's score in each window, with its best in bold.
inline std::string evidence(const ClozeExample& example, const Choice& choice) {
  std::string html = R"(<div class="wide"><table><tr><th>Window</th>)";
  for (std::size_t option = 0; option < example.options.size(); ++option) {
    html += concat(R"(<th><mark class=")",
                   option == example.label  ? "gold"
                   : option == choice.index ? "predicted"
                                            : "",
                   R"(">)", excerpt(example.options[option], true, false), "</mark></th>");
  }
  const std::vector<WindowScores> whole{{{0, example.context.size()}, choice.scores}};
  const std::vector<WindowScores>& windows = choice.windows.empty() ? whole : choice.windows;
  std::vector<double> best = windows.front().scores;
  for (const WindowScores& window : windows)
    std::ranges::transform(best, window.scores, best.begin(), std::ranges::max);
  for (const auto& [bytes, scores] : windows) {
    html +=
        "</tr><tr><td>" + excerpt(example.context.substr(bytes.begin, bytes.size()), true, true) + "</td>";
    for (std::size_t option = 0; option < scores.size(); ++option)
      html += concat(scores[option] == best[option] ? R"(<td class="best">)" : "<td>",
                     markup::decimals(scores[option], 2), "</td>");
  }
  return html + "</tr></table></div>";
}

}  // namespace legere::reporting
