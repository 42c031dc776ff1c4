// Results as files: legere's own lines, which can be read back whole, and the three tasks' submissions.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include "legere/data/predictions.hpp"
#include "legere/heads/discriminator.hpp"
#include "legere/heads/masked_lm.hpp"

namespace legere {

enum class PredictionFormat : std::uint8_t { jsonl, squad, dialdoc, recam };

namespace detail {

inline OrderedJson span_fields(const Candidate& span) {
  OrderedJson fields{{"answer", span.text},
                     {"start", span.start},
                     {"end", span.end},
                     {"score", span.score},
                     {"confidence", span.confidence}};
  if (span.document > 0) fields["document"] = span.document;
  return fields;
}

inline Candidate read_span_fields(const Json& line, const SpanExample& example) {
  Candidate span{text_field(line, {"answer"}),
                 as_index(required_field(line, {"start"}), "start"),
                 as_index(required_field(line, {"end"}), "end"),
                 {},
                 required_field(line, {"score"}),
                 required_field(line, {"confidence"}),
                 as_index(line.value("document", Json(0U)), "document")};
  const std::string_view passage = document_of(example, span.document);
  const std::size_t begin = byte_after_code_points(passage, span.start);
  require(begin <= passage.size() && passage.substr(begin).starts_with(span.text),
          "the passage does not have ", in_quotes(span.text), " at ", span.start);
  span.bytes = {begin, begin + span.text.size()};
  return span;
}

/// Calls `read(example, line)` in the examples' order.
template <class Example, class Read>
void for_each_prediction_line(std::span<const Example> examples, const std::filesystem::path& file,
                              const Read& read) {
  const std::string name = input_name(file);
  const std::string text = read_text(file);
  ValuesById<Json> lines;
  JsonSlice(name, text).each_record([&](const JsonSlice& slice, const Json& line) {
    if (is_failure(line)) return;
    require(line.contains("logits") || line.contains("confidence"), slice.where(),
            ": is not a line as predict writes it by default; a submission lacks the scores");
    lines.emplace_back(reading_at(slice.where(), [&] { return id_of(line, lines.size()); }), line);
  });
  const std::vector<Json> ordered = reading_at(name, [&] { return one_for_each(examples, lines); });
  for (std::size_t i = 0; i < examples.size(); ++i) {
    const std::string place = concat(name, ": example ", in_quotes(examples[i].id));
    reading_json(place, [&] { reading_at(place, [&] { read(examples[i], ordered[i]); }); });
  }
}

}  // namespace detail

inline OrderedJson prediction_line(const std::string& id, const Answer& answer, int top_k = 1) {
  if (!answer.error.empty()) return {{"id", id}, {"error", answer.error}};
  OrderedJson line{{"id", id}};
  line.update(detail::span_fields(answer));
  if (top_k > 1) {
    line["spans"] = OrderedJson::array();
    for (const Candidate& span : answer.spans) line["spans"].push_back(detail::span_fields(span));
    if (answer.no_answer_confidence > 0) {
      line["no_answer_score"] = answer.no_answer_score;
      line["no_answer_confidence"] = answer.no_answer_confidence;
    }
  }
  if (answer.question_cut) line["question_cut"] = true;
  return line;
}

inline OrderedJson prediction_line(const std::string& id, const Choice& choice, int /*top_k*/ = 1) {
  if (!choice.error.empty()) return {{"id", id}, {"error", choice.error}};
  OrderedJson line{{"id", id},
                   {"choice", choice.index},
                   {"option", choice.option},
                   {"logits", choice.logits},
                   {"probabilities", choice.probabilities}};
  // Those two can be told apart by whether the lowest logit or the highest was chosen.
  if (!choice.head.empty() && choice.head != Discriminator::name && choice.head != MaskedLm::name)
    line["head"] = choice.head;
  if (choice.question_cut) line["question_cut"] = true;
  return line;
}

/// Refuses a format that cannot hold these examples' results. Lets a caller do so before a long prediction.
template <class Example>
void require_format(const std::vector<Example>& examples, PredictionFormat format) {
  if (format == PredictionFormat::jsonl) return;
  constexpr bool cloze = std::is_same_v<Example, ClozeExample>;
  require(cloze == (format == PredictionFormat::recam), "the submission formats for ",
          cloze ? "cloze are: recam" : "span are: squad, dialdoc");
  std::unordered_set<std::string_view> ids;
  for (const Example& example : examples) {
    require(ids.insert(example.id).second, "the id ", detail::in_quotes(example.id),
            " repeats, which a submission cannot hold");
    // ReCAM's scorer knows no quoting, and a spreadsheet would run such an id as a formula.
    require(!cloze || (example.id.find_first_of(",;\"\t\r\n") == std::string::npos &&
                       trim(example.id).find_first_of("=+-@") != 0),
            "the id ", detail::in_quotes(example.id), " cannot stand in a ReCAM submission");
  }
}

template <class Example, class Result>
std::string predictions_as_text(const std::vector<Example>& examples, const std::vector<Result>& results,
                                PredictionFormat format = PredictionFormat::jsonl, int top_k = 1) {
  require(results.size() == examples.size(), results.size(), " results for ", examples.size(), " examples");
  require_format(examples, format);
  const bool squad = format == PredictionFormat::squad;
  const bool one_document = squad || format == PredictionFormat::dialdoc;
  std::string text;
  for (std::size_t i = 0; i < examples.size(); ++i) {
    const std::string& id = examples[i].id;
    require(format == PredictionFormat::jsonl || results[i].error.empty(), results[i].error);
    if (format == PredictionFormat::jsonl) {
      text += prediction_line(id, results[i], top_k).dump();
    } else if constexpr (std::is_same_v<Result, Choice>) {
      text += concat(id, ",", results[i].index);
    } else if (squad) {
      text += Json(id).dump() + ": " + Json(results[i].text).dump();
    } else {
      text += OrderedJson{{"id", id},
                          {"prediction_text", results[i].text},
                          {"no_answer_probability", results[i].found() ? 0.0 : 1.0}}
                  .dump();
    }
    text += one_document && i + 1 < examples.size() ? ",\n" : "\n";
  }
  return !one_document ? text : squad ? "{\n" + text + "}\n" : "[\n" + text + "]\n";
}

/// legere's own lines, one for each example.
inline std::vector<Choice> read_predictions(std::span<const ClozeExample> examples,
                                            const std::filesystem::path& file) {
  std::vector<Choice> choices;
  bool higher_is_better = true;
  detail::for_each_prediction_line(examples, file, [&](const ClozeExample& example, const Json& line) {
    const std::vector<double> logits = detail::list_field(line, "logits");
    const std::size_t index = detail::as_index(detail::required_field(line, {"choice"}), "choice");
    require(logits.size() == example.options.size() && index < logits.size() &&
                line.value("option", example.options[index]) == example.options[index],
            "the prediction is for other options");
    higher_is_better = higher_is_better && logits[index] == std::ranges::max(logits);
    choices.push_back({.logits = logits,
                       .question_cut = line.value("question_cut", false),
                       .head = line.value("head", "")});
  });
  for (std::size_t i = 0; i < choices.size(); ++i) {
    const Choice read = choices[i];
    choices[i] = Choice::from_logits(examples[i].options, read.logits, higher_is_better);
    choices[i].question_cut = read.question_cut;
    choices[i].head = !read.head.empty() ? std::string_view(read.head)
                      : higher_is_better ? MaskedLm::name
                                         : Discriminator::name;
  }
  return choices;
}

inline std::vector<Answer> read_predictions(std::span<const SpanExample> examples,
                                            const std::filesystem::path& file) {
  std::vector<Answer> answers;
  detail::for_each_prediction_line(examples, file, [&](const SpanExample& example, const Json& line) {
    Answer& answer = answers.emplace_back(Answer{detail::read_span_fields(line, example)});
    for (const Json& span : line.value("spans", Json::array()))
      answer.spans.push_back(detail::read_span_fields(span, example));
    if (answer.spans.empty() && answer.found()) answer.spans.push_back(answer);
    answer.question_cut = line.value("question_cut", false);
    answer.no_answer_score = line.value("no_answer_score", 0.0);
    answer.no_answer_confidence = line.value("no_answer_confidence", 0.0);
  });
  return answers;
}

}  // namespace legere
