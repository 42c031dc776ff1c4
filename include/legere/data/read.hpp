// Reading data sets: ReCAM, SQuAD (nested or flat), MRQA and Doc2Dial. The layout is found from the fields.
#pragma once

#include <cstddef>
#include <filesystem>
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
#include "legere/data/recam.hpp"
#include "legere/data/records.hpp"
#include "legere/data/squad.hpp"
#include "legere/data/text_file.hpp"

namespace legere {

using Examples = std::variant<std::vector<ClozeExample>, std::vector<SpanExample>>;

namespace detail {

/// Gathers the examples of one file, record by record.
class ExampleCollector {
 public:
  explicit ExampleCollector(std::filesystem::path documents) : documents_(std::move(documents)) {}

  void add_record(const JsonSlice& slice, const Json& record) {
    if (!record.contains("question") && Doc2Dial::holds_dialogues(record)) {
      require(!documents_.empty(), slice.where(),
              ": Doc2Dial dialogues need their documents too (doc2dial_doc.json; --docs in the program)");
      if (!doc2dial_) doc2dial_.emplace(documents_);
      doc2dial_->read_dialogues(slice, record, span_);
    } else {
      reading_at(slice.where(), [&] { add_group(record); });
    }
    if (!cloze_.empty() && !span_.empty())
      fail(slice.where(), ": questions with and without options are mixed");
  }

  Examples finish(std::string_view file) && {
    require(!cloze_.empty() || !span_.empty(), file, ": holds no examples");
    return cloze_.empty() ? Examples(std::move(span_)) : Examples(std::move(cloze_));
  }

 private:
  /// SQuAD nests data > paragraphs > qas, and a file may start at any of those levels.
  void add_group(const Json& record) {
    std::optional<SharedText> context;
    if (record.contains("question") || record.contains("dialogue"))
      return add_question(record, record, context);
    if (record.contains("qas")) {
      for (const Json& question : list_field(record, "qas")) add_question(question, record, context);
      return;
    }
    for (const char* key : {"data", "paragraphs"}) {
      if (!record.contains(key)) continue;
      for (const Json& child : list_field(record, key)) add_group(child);
      return;
    }
    require(!record.contains("doc_data"),
            "these are Doc2Dial's documents; the examples are in its dialogues");
    require(record.contains("header"), "no \"question\" field");  // MRQA opens with a header line.
  }

  /// `context` is read from `paragraph` by its first question, so that an error has an id to name.
  void add_question(const Json& record, const Json& paragraph, std::optional<SharedText>& context) {
    const std::string id = id_of(record, cloze_.size() + span_.size());
    reading_at("example " + in_quotes(id), [&] {
      const Json* turns = find_field(record, {"dialogue"});
      const bool asks = turns == nullptr || find_field(record, {"question"}) != nullptr;
      std::string question = asks ? text_field(record, {"question"}) : "";
      if (!context) context = passage(paragraph);
      if (has_options(record)) {
        std::vector<std::string> options = read_options(record);
        const std::optional<std::size_t> label = read_label(record, options.size());
        cloze_.push_back({id, std::move(question), *context, std::move(options), label});
      } else {
        span_.push_back({id, std::move(question), *context, read_answers(record)});
        if (!asks || (turns != nullptr && is_dialogue(*turns)))
          span_.back().dialogue = read_dialogue(list_field(record, "dialogue"));
      }
    });
  }

  /// Flat files repeat a passage for each of its questions; it is kept once.
  SharedText passage(const Json& record) {
    const SharedText text = text_field(record, {"context", "article", "passage"});
    return passages_.try_emplace(text.view(), text).first->second;
  }

  std::filesystem::path documents_;
  std::optional<Doc2Dial> doc2dial_;
  std::unordered_map<std::string_view, SharedText> passages_;
  std::vector<ClozeExample> cloze_;
  std::vector<SpanExample> span_;
};

template <class Example>
std::vector<Example> examples_of_kind(Examples examples, const std::filesystem::path& file,
                                      std::string_view complaint) {
  require(std::holds_alternative<std::vector<Example>>(examples), input_name(file), ": ", complaint);
  return std::get<std::vector<Example>>(std::move(examples));
}

}  // namespace detail

/// The examples of `file` ("-" is standard input) in its order: cloze if they have options, else span.
/// `documents` is Doc2Dial's file of documents, which other data sets do not need.
inline Examples read_examples(const std::filesystem::path& file,
                              const std::filesystem::path& documents = {}) {
  const std::string name = detail::input_name(file);
  const std::string text = read_text(file);
  detail::ExampleCollector collector(documents);
  detail::JsonSlice(name, text).each_record([&](const detail::JsonSlice& slice, const Json& record) {
    collector.add_record(slice, record);
  });
  return std::move(collector).finish(name);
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
