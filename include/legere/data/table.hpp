// Reading CSV (RFC 4180) and TSV with a header row, as records like those of a JSON-lines file.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "legere/core/error.hpp"
#include "legere/core/json.hpp"
#include "legere/core/utf8.hpp"
#include "legere/data/strings.hpp"
#include "legere/data/text_file.hpp"

namespace legere::detail {

constexpr bool is_line_end(char c) { return c == '\n' || c == '\r'; }

inline bool is_blank(std::string_view text) { return trim(text).empty(); }

inline std::string_view bare_name(std::string_view cell) {
  return trim(cell.substr(cell.starts_with(byte_order_mark) ? byte_order_mark.size() : 0));
}

/// The rows of a text, one at a time. The separator is the first comma, semicolon or tab of the header.
class TableRows {
 public:
  TableRows(std::string_view file, std::string_view text) : file_(file), rest_(text) {
    // Excel's line "sep=;".
    if (text.starts_with("sep=") && text.size() > 5 && is_line_end(text[5])) {
      candidates_ = separators_ = text[4];
      skip(5);
    }
  }

  /// The file and line where the last row began.
  std::string where() const { return concat(file_, ":", row_line_); }

  /// For a row that turns out to lie above the header, whose marks say nothing about the table's.
  void forget_separator() { separators_ = candidates_; }

  /// For a table that was written with a space after each separator.
  void skip_initial_spaces() { spaced_ = true; }

  /// The next row that is not blank; no cells at the end of the text.
  std::vector<std::string> next() {
    while (!rest_.empty()) {
      row_line_ = line_;
      std::vector<std::string> cells{cell()};
      while (!rest_.empty() && !is_line_end(rest_.front())) {
        separators_ = rest_.front();
        skip(spaced_ && rest_.substr(1, 1) == " " ? 2 : 1);
        cells.push_back(cell());
      }
      if (!rest_.empty()) skip(rest_.starts_with("\r\n") ? 2 : 1);
      if (!std::ranges::all_of(cells, is_blank)) return cells;
    }
    return {};
  }

 private:
  bool ends_cell(char c) const { return is_line_end(c) || std::ranges::contains(separators_, c); }

  void skip(std::size_t size) {
    for (std::size_t at = 0; at < size; ++at) {
      if (is_line_end(rest_[at]) && rest_.substr(at, 2) != "\r\n") ++line_;
    }
    rest_.remove_prefix(size);
  }

  std::size_t after_spaces(std::size_t at) const {
    return std::min(rest_.find_first_not_of(' ', at), rest_.size());
  }

  std::string cell() {
    const std::size_t open = after_spaces(0);
    if (rest_.substr(open, 1) == "\"") {
      std::string text;
      std::size_t from = open + 1;
      std::size_t quote = rest_.find('"', from);
      for (; quote != std::string_view::npos && rest_.substr(quote, 2) == "\"\"";
           quote = rest_.find('"', from)) {
        text += rest_.substr(from, quote + 1 - from);
        from = quote + 2;
      }
      const bool closed = quote != std::string_view::npos;
      if (const std::size_t end = closed ? after_spaces(quote + 1) : 0;
          closed && (end == rest_.size() || ends_cell(rest_[end]))) {
        text += rest_.substr(from, quote - from);
        skip(end);
        return text;
      }
      // Plain TSV has no quoting, so there a cell may simply open with a quotation.
      require(separators_ == "\t", file_, ":", line_, ": the quoted cell that starts here ",
              closed ? R"(holds a quote that is not doubled (write "" for "))" : "is never closed");
    }
    std::string text(rest_.begin(), std::ranges::find_if(rest_, [&](char c) { return ends_cell(c); }));
    rest_.remove_prefix(text.size());
    return text;
  }

  std::string_view file_;
  std::string_view rest_;
  std::string candidates_ = ",;\t";
  std::string separators_ = candidates_;
  bool spaced_ = false;
  std::size_t line_ = 1;
  std::size_t row_line_ = 1;
};

/// The first row with a cell that marks it, below any title. Nothing if that is not among the first twenty,
/// or if the text is no table.
inline std::vector<std::string> find_header(TableRows& rows,
                                            const std::function<bool(std::string_view)>& marks) {
  try {
    for (int row = 0; row < 20; ++row, rows.forget_separator()) {
      if (std::vector<std::string> cells = rows.next(); std::ranges::any_of(cells, marks)) return cells;
    }
    return {};
  } catch (const Error&) {
    return {};
  }
}

/// Visits each row below the header with its "file:line", as an object of strings under the columns' names.
/// Blank rows, columns without a name and repeats of the header are passed over. False if there is no
/// header.
inline bool each_table_record(std::string_view file, std::string_view text,
                              const std::function<void(const std::string&, const Json&)>& visit,
                              const std::function<bool(std::string_view)>& marks_header = {}) {
  TableRows rows(file, text);
  std::vector<std::string> names = marks_header ? find_header(rows, marks_header) : rows.next();
  if (names.empty()) return false;
  if (names.size() > 1 && std::all_of(names.begin() + 1, names.end(),
                                      [](const std::string& name) { return name.starts_with(' '); }))
    rows.skip_initial_spaces();
  std::set<std::string> seen;
  for (std::string& name : names) {
    name = std::string(bare_name(name));
    require(name.empty() || seen.insert(name).second, rows.where(), ": two columns are named ",
            in_quotes(name));
  }
  const std::string header = abridged(comma_separated(names));
  for (std::vector<std::string> cells = rows.next(); !cells.empty(); cells = rows.next()) {
    while (cells.size() > names.size() && is_blank(cells.back())) cells.pop_back();
    require(cells.size() == names.size(), rows.where(), ": ", cells.size(), " cells, but the header (",
            header, ") has ", names.size(),
            "; the first row must name the columns, and a cell with a separator or line break needs quotes");
    if (std::ranges::equal(cells, names, {}, bare_name)) continue;  // Left where files were joined.
    Json record = Json::object();
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (!names[i].empty()) record[names[i]] = std::move(cells[i]);
    }
    visit(rows.where(), record);
  }
  return true;
}

}  // namespace legere::detail
