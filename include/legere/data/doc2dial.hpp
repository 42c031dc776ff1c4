// Doc2Dial 1.0.1 (Feng et al. 2020) as span examples, by the rules of the DialDoc 2021 shared task.
//
// A user turn that an agent turn follows is one example. Its question is the dialogue so far, newest turn
// first; its answer runs from the first to the last span that the agent's turn refers to. The document's
// spans are the example's boundaries.
#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "legere/core/error.hpp"
#include "legere/core/json.hpp"
#include "legere/core/utf8.hpp"
#include "legere/data/dialogue.hpp"
#include "legere/data/examples.hpp"
#include "legere/data/records.hpp"
#include "legere/data/strings.hpp"
#include "legere/data/text_file.hpp"

namespace legere::detail {

class Doc2Dial {
 public:
  /// Whether `record` is {domain: {document: [dialogue]}}, which test files give without "dial_data".
  static bool holds_dialogues(const Json& record) {
    const auto is_dialogues = [](const Json& list) {
      return list.is_array() && !list.empty() && list.front().contains("turns");
    };
    return record.contains("dial_data") || std::ranges::any_of(record, [&](const Json& domain) {
             return domain.is_object() && std::ranges::any_of(domain, is_dialogues);
           });
  }

  explicit Doc2Dial(const std::filesystem::path& documents) : name_(input_name(documents)) {
    const std::string text = read_text(documents);
    JsonSlice(name_, text).each_record([&](const JsonSlice& slice, const Json& record) {
      require(record.contains("doc_data"), name_, ": not Doc2Dial's documents, which are under \"doc_data\"");
      each_document(slice, "doc_data", [&](const Key& key, const JsonSlice& entry) {
        const Json document = entry.parse();
        reading_at(concat(entry.where(), ": ", Named{"document", key.second}),
                   [&] { documents_[key] = read_document(document, key.first); });
      });
    });
    require(!documents_.empty(), name_, ": holds no documents");
  }

  void read_dialogues(const JsonSlice& slice, const Json& record, std::vector<SpanExample>& examples) const {
    const char* wrapper = record.contains("dial_data") ? "dial_data" : nullptr;
    each_document(slice, wrapper, [&](const Key& key, const JsonSlice& dialogues) {
      const auto document = documents_.find(key);
      require(document != documents_.end(), dialogues.where(), ": ", name_, " has no document ",
              in_quotes(key.second), " in the domain ", in_quotes(key.first));
      dialogues.each_element([&](const JsonSlice& entry) {
        const Json dialogue = entry.parse();
        reading_at(entry.where(), [&] {
          const std::string id = as_id(required_field(dialogue, {"dial_id"}));
          reading_at(Named{"dialogue", id},
                     [&] { read_turns(id, list_field(dialogue, "turns"), document->second, examples); });
        });
      });
    });
  }

 private:
  using Key = std::pair<std::string, std::string>;  // Domain and document id.

  struct Source : Document {
    std::unordered_map<std::string, TextRange> spans{};  // The boundaries, by their ids.
    std::string domain{};
  };

  template <class Visit>
  static void each_document(const JsonSlice& slice, const char* wrapper, const Visit& visit) {
    slice.each_member([&](const std::string& key, const JsonSlice& value) {
      if (wrapper == nullptr) {
        value.each_member([&](const std::string& id, const JsonSlice& entry) { visit(Key(key, id), entry); });
      } else if (key == wrapper) {
        each_document(value, nullptr, visit);
      }
    });
  }

  static Source read_document(const Json& record, const std::string& domain) {
    Source document{{text_field(record, {"doc_text"})}, {}, domain};
    const std::size_t length = count_code_points(document.text);
    for (const auto& span : required_field(record, {"spans"}).items()) {
      const TextRange range{as_index(required_field(span.value(), {"start_sp"}), "start_sp"),
                            as_index(required_field(span.value(), {"end_sp"}), "end_sp")};
      require(range.begin <= range.end && range.end <= length, "span ", span.key(), " is outside the text");
      document.spans[span.key()] = range;
      document.boundaries.push_back(range);
    }
    std::ranges::sort(document.boundaries);
    return document;
  }

  static std::vector<GoldAnswer> grounding(const Json& references, const Source& document) {
    if (references.empty()) return {};
    TextRange range{std::string::npos, 0};
    for (const Json& reference : references) {
      const std::string id = as_id(required_field(reference, {"sp_id"}));
      const auto span = document.spans.find(id);
      if (span == document.spans.end()) fail("its document has no span ", in_quotes(id));
      range = {std::min(range.begin, span->second.begin), std::max(range.end, span->second.end)};
    }
    const std::string_view rest = document.text.substr(byte_after_code_points(document.text, range.begin));
    return {{std::string(rest.substr(0, byte_after_code_points(rest, range.size()))), range.begin}};
  }

  static void read_turns(const std::string& id, const Json& list, const Source& document,
                         std::vector<SpanExample>& examples) {
    const std::span<const Json> turns = list.get_ref<const Json::array_t&>();
    const std::vector<Turn> said = read_dialogue(list);
    const auto role = [&](std::size_t turn) { return said[turn].role; };
    const auto add = [&](std::size_t turn) -> SpanExample& {
      return examples.emplace_back(
          SpanExample{.id = id + "_" + as_id(required_field(turns[turn], {"turn_id"})),
                      .question = dialogue_as_question(std::span(said).first(turn + 1)).text,
                      .context = document.text,
                      .boundaries = document.boundaries,
                      .domain = document.domain});
    };
    for (std::size_t turn = 0; turn < turns.size(); ++turn) {
      if (role(turn) != "user" && role(turn) != "agent") {
        fail("the role ", in_quotes(role(turn)), " is neither \"user\" nor \"agent\"");
      }
    }
    // A test dialogue has no references and stops where the agent is to speak.
    if (std::ranges::none_of(turns, [](const Json& turn) { return turn.contains("references"); })) {
      require(!turns.empty(), "it has no turns");
      add(turns.size() - 1);
      return;
    }
    for (std::size_t turn = 0; turn + 1 < turns.size(); ++turn) {
      if (role(turn) == "user" && role(turn + 1) == "agent") {
        add(turn).answers = grounding(list_field(turns[turn + 1], "references"), document);
      }
    }
  }

  std::string name_;
  std::map<Key, Source> documents_;
};

}  // namespace legere::detail
