// Reading data sets: ReCAM, SQuAD (nested or flat), MRQA and Doc2Dial, in JSON or as a table. The layout is
// found from the fields.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

#include "legere/core/error.hpp"
#include "legere/core/json.hpp"
#include "legere/data/doc2dial.hpp"
#include "legere/data/examples.hpp"
#include "legere/data/exports.hpp"
#include "legere/data/recam.hpp"
#include "legere/data/records.hpp"
#include "legere/data/squad.hpp"
#include "legere/data/table.hpp"
#include "legere/data/text_file.hpp"

namespace legere {

using Examples = std::variant<std::vector<ClozeExample>, std::vector<SpanExample>>;

/// Reads a file's examples in its order, a piece at a time: cloze if they have options, else span.
class ExampleReader {
 public:
  /// "-" is standard input. `documents` is Doc2Dial's file of documents, which other data sets do not need.
  /// With `on_fault`, a question that cannot be read is told of and left out, where otherwise it throws.
  explicit ExampleReader(const std::filesystem::path& file, std::filesystem::path documents = {},
                         std::function<void(const std::string& message)> on_fault = {})
      : text_(file), documents_(std::move(documents)), on_fault_(std::move(on_fault)) {}

  /// Those in about `bytes` of JSON lines, or fewer if a pipe pauses. Other layouts come at once.
  /// Nothing at the end.
  std::optional<Examples> next(std::size_t bytes = at_once) {
    while (!text_.at_end() && cloze_.empty() && span_.empty()) add_piece(text_.next(bytes));
    require(position_ > 0, text_.name(), ": holds no examples");
    passages_.clear();
    if (!cloze_.empty()) return std::exchange(cloze_, {});
    if (!span_.empty()) return std::exchange(span_, {});
    return std::nullopt;
  }

  bool at_end() const { return text_.at_end(); }

 private:
  void add_piece(const detail::TextReader::Piece& piece) {
    if (piece.line > 1 || detail::opens_as_json(piece.text) || detail::is_blank(piece.text)) {
      detail::JsonSlice(text_.name(), piece.text, piece.line)
          .each_record(
              [&](const detail::JsonSlice& slice, const Json& record) { add_record(slice, record); });
      return;
    }
    const auto add_row = [&](const std::string& where, const Json& row) {
      where_ = where;
      add_or_tell([&] { add_question(detail::record_of_row(row)); });
    };
    if (detail::each_table_record(text_.name(), piece.text, add_row, detail::names_questions)) return;
    fail(text_.name(), ":1: neither JSON nor a table with a \"question\" column; it starts with ",
         detail::in_quotes(trim(piece.text)));
  }

  void add_record(const detail::JsonSlice& slice, const Json& record) {
    where_ = slice.where();
    if (record.contains("question") || !detail::Doc2Dial::holds_dialogues(record)) return add_group(record);
    require(!documents_.empty(), where_,
            ": Doc2Dial dialogues need their documents too (doc2dial_doc.json; --docs in the program)");
    detail::reading_at(where_, [&] { require_one_task(false); });
    if (!doc2dial_) doc2dial_.emplace(documents_);
    const std::size_t before = span_.size();
    doc2dial_->read_dialogues(slice, record, span_);
    position_ += span_.size() - before;
  }

  const Json& list_in(const Json& record, const char* key) const {
    return detail::reading_at(where_, [&]() -> const Json& { return detail::list_field(record, key); });
  }

  /// SQuAD nests data > paragraphs > qas, and a file may start at any of those levels.
  void add_group(const Json& record) {
    if (detail::holds_columns(record))
      return detail::each_record_of_columns(
          record, [&](const Json& row) { add_or_tell([&] { add_question(row); }); });
    if (record.contains("question") || record.contains("dialogue"))
      return add_or_tell([&] { add_question(record); });
    if (record.contains("qas")) {
      std::optional<SharedText> context;
      for (const Json& question : list_in(record, "qas"))
        add_or_tell([&] { add_question(question, record, context); });
      return;
    }
    for (const char* key : {"data", "paragraphs"}) {
      if (!record.contains(key)) continue;
      for (const Json& child : list_in(record, key)) add_group(child);
      return;
    }
    if (record.contains("header")) return;  // MRQA's first line.
    require(!record.contains("doc_data"), where_,
            ": these are Doc2Dial's documents; the examples are in its dialogues");
    add_or_tell([&] {
      for (const auto& field : record.items()) {
        if (detail::names_questions(field.key())) return add_question(detail::with_plain_names(record));
      }
      fail("no \"question\" field");
    });
  }

  void add_or_tell(const std::function<void()>& add) {
    try {
      detail::reading_at(where_, add);
    } catch (const Error& error) {
      if (!on_fault_) throw;
      on_fault_(error.what());
    }
    ++position_;
  }

  void add_question(const Json& record) {
    std::optional<SharedText> context;
    add_question(record, record, context);
  }

  /// `context` is read from `paragraph` by its first question, so that an error has an id to name.
  void add_question(const Json& record, const Json& paragraph, std::optional<SharedText>& context) {
    const std::string id = detail::id_of(record, position_);
    const bool is_cloze = detail::has_options(record);
    require_one_task(is_cloze);
    detail::naming_example(id, [&] {
      const Json* turns = detail::find_field(record, {"dialogue"});
      const bool asks = turns == nullptr || detail::find_field(record, {"question"}) != nullptr;
      std::string question = asks ? detail::text_field(record, {"question"}) : "";
      const bool lists_documents = !is_cloze &&
                                   detail::find_field(paragraph, detail::passage_names) == nullptr &&
                                   detail::find_field(record, {"contexts"}) != nullptr;
      std::vector<Document> documents = lists_documents ? read_documents(record) : std::vector<Document>{};
      if (!context || lists_documents)
        context = lists_documents ? documents.front().text : passage(paragraph);
      const Json* named = detail::find_field(record, {"domain", "subset"});
      const std::string domain = named != nullptr && named->is_string() ? named->get<std::string>() : "";
      if (is_cloze) {
        std::vector<std::string> options = detail::read_options(record);
        const std::optional<std::size_t> label = detail::read_label(record, options.size());
        cloze_.push_back({id, std::move(question), *context, std::move(options), label, domain});
        return;
      }
      SpanExample example{id, std::move(question), *context, detail::read_answers(record, *context)};
      if (!asks || (turns != nullptr && detail::is_dialogue(*turns)))
        example.dialogue = detail::read_dialogue(detail::list_field(record, "dialogue"));
      example.boundaries = lists_documents ? documents.front().boundaries : detail::read_boundaries(record);
      if (lists_documents) example.other_documents.assign(documents.begin() + 1, documents.end());
      example.domain = domain;
      span_.push_back(std::move(example));
    });
  }

  /// "contexts" lists texts, or records with a passage and its boundaries.
  std::vector<Document> read_documents(const Json& record) {
    std::vector<Document> documents;
    for (const Json& entry : detail::list_field(record, "contexts")) {
      documents.push_back(entry.is_object() ? Document{passage(entry), detail::read_boundaries(entry)}
                                            : Document{shared(detail::as_text(entry, "contexts"))});
    }
    require(!documents.empty(), "\"contexts\" is empty");
    return documents;
  }

  void require_one_task(bool is_cloze) {
    if (!is_cloze_) is_cloze_ = is_cloze;
    require(is_cloze_ == is_cloze, "questions with and without options are mixed");
  }

  /// Flat files repeat a passage for each of its questions; it is kept once.
  SharedText shared(const SharedText& text) { return passages_.try_emplace(text.view(), text).first->second; }
  SharedText passage(const Json& record) { return shared(detail::text_field(record, detail::passage_names)); }

  detail::TextReader text_;
  std::filesystem::path documents_;
  std::function<void(const std::string&)> on_fault_;
  std::optional<detail::Doc2Dial> doc2dial_;
  std::string where_;         ///< Of the record at hand.
  std::size_t position_ = 0;  ///< Of the next question in the file.
  std::optional<bool> is_cloze_;
  std::unordered_map<std::string_view, SharedText> passages_;
  std::vector<ClozeExample> cloze_;
  std::vector<SpanExample> span_;
};

namespace detail {

template <class Example>
std::vector<Example> examples_of_kind(Examples examples, const std::filesystem::path& file,
                                      std::string_view complaint) {
  require(std::holds_alternative<std::vector<Example>>(examples), input_name(file), ": ", complaint);
  return std::get<std::vector<Example>>(std::move(examples));
}

}  // namespace detail

/// All of them, as ExampleReader reads them.
inline Examples read_examples(const std::filesystem::path& file,
                              const std::filesystem::path& documents = {}) {
  return ExampleReader(file, documents).next().value();
}

inline std::vector<ClozeExample> read_cloze(const std::filesystem::path& file) {
  return detail::examples_of_kind<ClozeExample>(
      read_examples(file), file, R"(not cloze data: the questions have no "options" or "option_0")");
}

inline std::vector<SpanExample> read_span(const std::filesystem::path& file,
                                          const std::filesystem::path& documents = {}) {
  return detail::examples_of_kind<SpanExample>(read_examples(file, documents), file,
                                               "not span data: the questions have options");
}

}  // namespace legere
