// Records as spreadsheets and data frames export them, brought to the shape of a JSON line.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "legere/data/python_literal.hpp"
#include "legere/data/records.hpp"

namespace legere::detail {

inline constexpr std::initializer_list<const char*> passage_names{"context", "article", "passage"};

/// "Answer Start" is answer_start.
inline std::string plain_name(std::string_view name) {
  std::string plain(trim(name));
  for (char& c : plain)
    c = c == ' ' || c == '-' ? '_' : c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return plain;
}

inline bool names_questions(std::string_view name) {
  const std::string plain = plain_name(name);
  return plain == "question" || plain == "dialogue";
}

inline Json with_plain_names(const Json& record) {
  Json plain = Json::object();
  for (const auto& [name, value] : record.items()) {
    require(plain.emplace(plain_name(name), value).second, "two fields are named ",
            in_quotes(plain_name(name)));
  }
  return plain;
}

/// Every cell of a table is text. An empty one is a field left out, unless an empty text has a meaning.
inline Json record_of_row(const Json& row) {
  static const std::set<std::string_view> answers{"answer", "answer_text", "answers", "answers.text"};
  static const std::set<std::string_view> lists{
      "options",          "answers",  "answer_start", "answers.text", "answers.answer_start",
      "detected_answers", "dialogue", "boundaries",   "contexts"};
  Json record = with_plain_names(row);
  for (const auto& [name, value] : record.items()) {
    if (std::ranges::contains(passage_names, std::string_view(name))) continue;  // Offsets count its spaces.
    const std::string cell(trim(value.get_ref<const std::string&>()));
    if (lists.contains(name) && opens_as_json(cell)) {
      value = parse_literal(cell, concat(in_quotes(name)));
    } else if (cell.empty() && name != "question") {
      value = nullptr;
    } else if (name == "id" && cell.ends_with(".0") &&
               cell.find_first_not_of("0123456789") == cell.size() - 2) {
      value = cell.substr(0, cell.size() - 2);  // A column of numbers with a gap in it is written as floats.
    } else if (!answers.contains(name)) {
      value = cell;
    }
  }
  const auto is_filled = [&](const char* name) {
    const Json* value = find_field(record, {name});
    return value != nullptr && (!value->is_string() || !value->get_ref<const std::string&>().empty());
  };
  require(is_filled("question") || is_filled("dialogue") || std::ranges::any_of(passage_names, is_filled),
          "the row has neither a question nor a passage; delete it if it holds totals or notes");
  return record;
}

/// Whether `record` is {column: [values]} or, as pandas writes by default, {column: {row number: value}}.
inline bool holds_columns(const Json& record) {
  const Json* questions = find_field(record, {"question"});
  return questions != nullptr && std::ranges::all_of(record, [&](const Json& column) {
           return column.is_structured() && column.type() == questions->type() &&
                  column.size() == questions->size();
         });
}

inline void each_record_of_columns(const Json& columns, const std::function<void(const Json&)>& visit) {
  const Json& questions = columns.at("question");
  std::vector<std::string> rows;
  for (const auto& row : questions.items()) rows.push_back(row.key());
  std::ranges::sort(rows, {},
                    [](const std::string& row) { return std::pair(row.size(), std::string_view(row)); });
  for (std::size_t i = 0; i < rows.size(); ++i) {
    Json record = Json::object();
    for (const auto& [name, column] : columns.items())
      record[name] = column.is_array() ? column[i] : column.value(rows[i], Json());
    visit(record);
  }
}

}  // namespace legere::detail
