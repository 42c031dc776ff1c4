// The gold answers of one question, as SQuAD, Hugging Face's exports of it and MRQA write them, and
// where its answers may lie.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "legere/core/error.hpp"
#include "legere/core/json.hpp"
#include "legere/data/answer_words.hpp"
#include "legere/data/examples.hpp"
#include "legere/data/records.hpp"

namespace legere::detail {

/// Adds "text", {"text", "answer_start"}, {"text": [...], "answer_start": [...]}, or a list of these.
inline void append_answers(std::vector<GoldAnswer>& answers, const Json& value) {
  const auto add = [&](const Json& text, const Json* start) {
    GoldAnswer& answer = answers.emplace_back(GoldAnswer{.text = as_text(text, "answers")});
    // Beside an empty text, exporters write 0 or -1 for want of a position.
    if (start != nullptr && !start->is_null() && !answer.text.empty())
      answer.start = as_index(*start, "answer_start");
  };
  if (value.is_array()) {
    for (const Json& answer : value) append_answers(answers, answer);
    return;
  }
  if (!value.is_object()) return add(value, nullptr);
  const Json& texts = required_field(value, {"text"});
  const Json* starts = find_field(value, {"answer_start"});
  if (!texts.is_array()) return add(texts, starts);
  require(starts == nullptr || (starts->is_array() && starts->size() == texts.size()),
          "\"answer_start\" should be a list as long as \"text\"");
  for (std::size_t i = 0; i < texts.size(); ++i) add(texts[i], starts != nullptr ? &(*starts)[i] : nullptr);
}

/// MRQA's first detected answer, whose span includes its last character. Hugging Face's export
/// has {"text": [...], "char_spans": [{"start": [...], "end": [...]}]} for [{"text", "char_spans": [[a,
/// b]]}].
inline GoldAnswer first_detected(const Json& detected, std::string_view passage) {
  const bool exported = detected.is_object();
  const auto field = [&](const char* key) -> const Json& {
    return exported ? detected.at(key).at(0) : detected.at(0).at(key);
  };
  const auto edge = [&](const char* key, std::size_t side) {
    const Json& spans = field("char_spans");
    return as_index(exported ? spans.at(key).at(0) : spans.at(0).at(side), "char_spans");
  };
  GoldAnswer answer{as_text(field("text"), "text"), edge("start", 0)};
  // Some of MRQA's sets found their answers whatever the case, and give the text as it was sought.
  const std::size_t begin = byte_after_code_points(passage, *answer.start);
  const std::size_t end = byte_after_code_points(passage, edge("end", 1) + 1);
  if (begin < end && end != std::string_view::npos) {
    const std::string_view found = passage.substr(begin, end - begin);
    if (squad::answer_words(found) == squad::answer_words(answer.text)) answer.text = found;
  }
  return answer;
}

/// `answers`, or what a flat export has in its place. Null if there is neither.
inline Json gathered_answers(const Json& record) {
  const Json* texts = find_field(record, {"answers", "answers.text"});
  if (texts == nullptr) {
    texts = find_field(record, {"answer", "answer_text"});
    if (texts == nullptr || !(texts->is_number() || texts->is_string()) || as_text(*texts, "answer").empty())
      return {};
  }
  const Json* starts = find_field(record, {"answers.answer_start", "answer_start"});
  const bool bare =
      texts->is_primitive() || (texts->is_array() && std::ranges::all_of(*texts, &Json::is_primitive));
  return starts != nullptr && bare && !texts->empty() ? Json{{"text", *texts}, {"answer_start", *starts}}
                                                      : *texts;
}

inline std::optional<std::vector<GoldAnswer>> read_answers(const Json& record, std::string_view passage) {
  const Json given = gathered_answers(record);
  std::vector<GoldAnswer> answers;
  if (!given.is_null()) append_answers(answers, given);
  // MRQA lists bare texts to score against, and says apart from them where one stands.
  const Json* detected = find_field(record, {"detected_answers"});
  if (detected != nullptr &&
      !(detected->is_object() ? required_field(*detected, {"text"}) : *detected).empty()) {
    GoldAnswer first =
        reading_json("\"detected_answers\"", [&] { return first_detected(*detected, passage); });
    std::erase_if(answers, [&](const GoldAnswer& answer) { return answer.text == first.text; });
    answers.insert(answers.begin(), std::move(first));
  }

  const Json* flag = find_field(record, {"is_impossible"});
  if (flag == nullptr) return !given.is_null() || !answers.empty() ? std::optional(answers) : std::nullopt;
  if (*flag == true || *flag == 1 || *flag == "1" || *flag == "true" || *flag == "True" || *flag == "TRUE") {
    require(std::ranges::all_of(answers, [](const GoldAnswer& answer) { return answer.text.empty(); }),
            "\"is_impossible\" is true, yet there are answers");
    return std::vector<GoldAnswer>();
  }
  // Said to be answerable, so an empty list withholds the answers and must not become "no answer".
  return answers.empty() ? std::nullopt : std::optional(answers);
}

/// "boundaries": [[start, end], ...]
inline std::vector<TextRange> read_boundaries(const Json& record) {
  if (find_field(record, {"boundaries"}) == nullptr) return {};
  std::vector<TextRange> boundaries;
  for (const Json& pair : list_field(record, "boundaries")) {
    require(pair.is_array() && pair.size() == 2, "\"boundaries\" should be a list of [start, end] pairs");
    boundaries.push_back({as_index(pair[0], "boundaries"), as_index(pair[1], "boundaries")});
  }
  return boundaries;
}

}  // namespace legere::detail
