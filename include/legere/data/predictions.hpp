// Scoring a file of predictions: legere's own lines, or a SQuAD, DialDoc or ReCAM submission.
#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "legere/core/error.hpp"
#include "legere/core/json.hpp"
#include "legere/core/utf8.hpp"
#include "legere/data/examples.hpp"
#include "legere/data/metrics.hpp"
#include "legere/data/records.hpp"
#include "legere/data/text_file.hpp"

namespace legere {

template <class Metrics>
struct ScoredFile {
  Metrics metrics{};        ///< Over the examples that have a prediction.
  std::size_t missing = 0;  ///< Examples without a prediction.
  std::size_t unknown = 0;  ///< Predictions without an example.
};

namespace detail {

template <class Value>
using ValuesById = std::vector<std::pair<std::string, Value>>;

/// The line that predict writes for an example that it could not read. It counts as no prediction.
inline bool is_failure(const Json& line) {
  return line.size() == 2 && line.contains("id") && line.contains("error");
}

/// Reads records with an id and one of `keys`, or objects that map ids to values. `confidences` gets those
/// of the records that have one.
template <class Value>
ValuesById<Value> read_json_predictions(const JsonSlice& file, std::initializer_list<const char*> keys,
                                        Value (*convert)(const Json&, std::string_view),
                                        ValuesById<double>* confidences = nullptr) {
  ValuesById<Value> predictions;
  file.each_record([&](const JsonSlice& slice, const Json& record) {
    if (is_failure(record)) return;
    if (record.contains("id") || find_field(record, keys) != nullptr) {
      reading_at(slice.where(), [&] {
        predictions.emplace_back(id_of(record, predictions.size()),
                                 convert(required_field(record, keys), *keys.begin()));
        const Json* written = find_field(record, {"confidence"});
        if (confidences == nullptr || written == nullptr) return;
        const Json confidence = to_number(*written);
        if (confidence.is_number())
          confidences->emplace_back(predictions.back().first, confidence.get<double>());
      });
      return;
    }
    slice.each_member([&](const std::string& id, const JsonSlice& value) {
      const Json parsed = value.parse();
      reading_at(value.where(), [&] { predictions.emplace_back(id, convert(parsed, abridged(id))); });
    });
  });
  return predictions;
}

/// ReCAM's "id,choice" lines. Spreadsheets add a header and quotes, and separate by semicolons or tabs.
inline ValuesById<std::size_t> read_choice_table(std::string_view file, std::string_view text) {
  const auto cell = [](std::string_view raw) {
    raw = trim(raw);
    const bool quoted = raw.size() > 1 && raw.starts_with('"') && raw.ends_with('"');
    return std::string(quoted ? raw.substr(1, raw.size() - 2) : raw);
  };
  ValuesById<std::size_t> predictions;
  bool may_be_header = true;
  for (std::size_t line = 1; !text.empty(); ++line) {
    std::string_view row = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(row.size());
    text.remove_prefix(std::min<std::size_t>(text.size(), text.starts_with("\r\n") ? 2 : 1));
    row = row.substr(0, row.find_last_not_of(",;\t ") + 1);
    if (row.empty()) continue;
    const std::size_t split = row.find_last_of(",;\t");
    const std::string last = split == std::string_view::npos ? "" : cell(row.substr(split + 1));
    const std::optional<std::size_t> choice = to_index(last);
    const bool header =
        std::exchange(may_be_header, false) && row.find_first_of("0123456789") == std::string_view::npos;
    if (choice) {
      // A writer that turns the choice 2 into 2.0 or 2e+00 does the same to a numeric id.
      const std::string id = cell(row.substr(0, split));
      const std::optional<std::size_t> number = to_index(id);
      predictions.emplace_back(number && last != std::to_string(*choice) ? std::to_string(*number) : id,
                               *choice);
    } else if (!header) {
      fail(file, ":", line, ": expected \"id,choice\" but found ", in_quotes(row));
    }
  }
  return predictions;
}

template <class Example, class Value>
struct Paired {
  std::vector<Example> examples{};  ///< Those that have a prediction, in their order.
  std::vector<Value> values{};
  std::size_t unknown = 0;  ///< Predictions without an example.
};

template <class Example, class Value>
Paired<Example, Value> pair_by_id(std::span<const Example> examples, const ValuesById<Value>& predictions) {
  require(!predictions.empty(), "holds no predictions");
  Paired<Example, Value> paired;
  // Ids in the examples' own order are clear even if they repeat.
  if (std::ranges::equal(examples, predictions, {}, &Example::id, &std::pair<std::string, Value>::first)) {
    paired.examples.assign(examples.begin(), examples.end());
    for (const auto& prediction : predictions) paired.values.push_back(prediction.second);
    return paired;
  }

  std::unordered_map<std::string_view, const Value*> by_id;
  for (const auto& [id, value] : predictions) {
    if (*by_id.try_emplace(id, &value).first->second != value) {
      fail("the id ", in_quotes(id), " has two different predictions");
    }
  }
  std::unordered_set<std::string_view> seen;
  for (const Example& example : examples) {
    const auto found = by_id.find(example.id);
    if (found == by_id.end()) continue;
    if (!seen.insert(example.id).second)
      fail("the id ", in_quotes(example.id), " fits more than one example");
    paired.examples.push_back(example);
    paired.values.push_back(*found->second);
  }
  require(!paired.values.empty(), "no id is in the data: the predictions start with ",
          in_quotes(predictions.front().first), ", the examples with ", in_quotes(examples.front().id));
  paired.unknown = by_id.size() - paired.values.size();
  return paired;
}

template <class Example, class Value>
std::vector<Value> one_for_each(std::span<const Example> examples, const ValuesById<Value>& predictions) {
  Paired<Example, Value> paired = pair_by_id(examples, predictions);
  const auto first_missing =
      std::ranges::mismatch(examples, paired.examples, {}, &Example::id, &Example::id).in1;
  if (first_missing == examples.end()) return std::move(paired.values);
  fail(examples.size() - paired.values.size(), " of ", examples.size(),
       " examples have no prediction; the first is ", in_quotes(first_missing->id));
}

/// The option chosen for each id, from a file of any format.
inline ValuesById<std::size_t> read_by_id(std::span<const ClozeExample> /*task*/,
                                          const std::filesystem::path& file,
                                          ValuesById<double>& /*confidences*/) {
  const std::string name = input_name(file);
  const std::string text = read_text(file);
  return opens_as_json(text) ? read_json_predictions({name, text}, {"choice"}, as_index)
                             : read_choice_table(name, text);
}

/// Likewise, the answer's text.
inline ValuesById<std::string> read_by_id(std::span<const SpanExample> /*task*/,
                                          const std::filesystem::path& file,
                                          ValuesById<double>& confidences) {
  const std::string name = input_name(file);
  const std::string text = read_text(file);
  return read_json_predictions({name, text}, {"answer", "prediction_text"}, as_text, &confidences);
}

/// In the examples' order, or none unless each has one.
template <class Example>
std::vector<double> all_confidences(std::span<const Example> examples, const ValuesById<double>& found) {
  if (found.size() < examples.size()) return {};
  try {
    return one_for_each(examples, found);
  } catch (const Error&) {
    return {};  // A missing or ambiguous confidence is no reason to refuse the answers.
  }
}

template <class Metrics, class Example, class Score>
ScoredFile<Metrics> score_by_id(std::span<const Example> examples, const std::filesystem::path& file,
                                const Score& score_pairs) {
  require_labels(examples);
  ValuesById<double> confidences;
  const auto decisions = read_by_id(examples, file, confidences);
  return reading_at(input_name(file), [&]() -> ScoredFile<Metrics> {
    const auto paired = pair_by_id(examples, decisions);
    return {score_pairs(paired.examples, paired.values, all_confidences(examples, confidences)),
            examples.size() - paired.examples.size(), paired.unknown};
  });
}

}  // namespace detail

inline ScoredFile<ClozeMetrics> score_file(std::span<const ClozeExample> examples,
                                           const std::filesystem::path& predictions) {
  return detail::score_by_id<ClozeMetrics>(
      examples, predictions, [](const auto& matched, const auto& choices, const auto& /*confidences*/) {
        return score(matched, choices);
      });
}

inline ScoredFile<SpanMetrics> score_file(std::span<const SpanExample> examples,
                                          const std::filesystem::path& predictions) {
  const bool version_2 =
      detail::count_unanswerable(examples) > 0;  // Of the data set, whichever part is scored.
  return detail::score_by_id<SpanMetrics>(
      examples, predictions, [&](const auto& matched, const auto& answers, const auto& confidences) {
        SpanMetrics metrics = detail::score_answers(matched, answers, version_2);
        if (!confidences.empty())
          metrics.calibration_error = calibration_error(confidences, metrics.exact_each);
        return metrics;
      });
}

/// The option chosen, or the answer's text, for every example. `confidences` gets theirs, if each has one.
template <class Example>
auto read_decisions(const std::vector<Example>& examples, const std::filesystem::path& predictions,
                    std::vector<double>* confidences = nullptr) {
  detail::ValuesById<double> found;
  const auto decisions = detail::read_by_id(examples, predictions, found);
  return detail::reading_at(detail::input_name(predictions), [&] {
    if (confidences != nullptr) *confidences = detail::all_confidences(std::span(examples), found);
    return detail::one_for_each(std::span(examples), decisions);
  });
}

}  // namespace legere
