// The large parts of tokenizer files: pieces and merges, from tokenizer.json or from the bare files.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "legere/core/error.hpp"
#include "legere/core/file.hpp"
#include "legere/core/json.hpp"
#include "legere/text/spec.hpp"
#include "legere/text/unicode.hpp"

namespace legere::tokenizing {

/// RoBERTa's tokenizer.json has 1.3 MiB and 100,000 entries: pieces, merges and other values.
constexpr std::size_t max_file_bytes = std::size_t{64} << 20U;
constexpr std::size_t max_file_entries = 2'000'000;

inline void require_entry_limit(std::size_t count) {
  require(count <= max_file_entries, "more entries than the limit of ", max_file_entries);
}

/// Runs `read`, putting `source` before the message of whatever goes wrong.
template <class Read>
decltype(auto) blaming(const std::string& source, const Read& read) {
  return reading_json(source, [&]() -> decltype(auto) { return detail::reading_at(source, read); });
}

inline std::int32_t token_id(const Json& value) {
  require(value.is_number_integer() && value >= 0 && value < std::numeric_limits<std::int32_t>::max(),
          "a token id is not a whole number from 0 to 2147483646");
  return value.get<std::int32_t>();
}

/// Receives a parser's events and builds the document, except that the entries of `model.vocab` and
/// `model.merges` go straight to a Vocabulary and leave those two empty. A tree of them would take longer
/// to build than all the rest of loading.
class VocabularyParser {
 public:
  /// With `bare`, the document itself is the vocabulary, as in vocab.json.
  VocabularyParser(Json& document, Vocabulary& vocabulary, bool bare)
      : document_(&document), vocabulary_(&vocabulary), bare_(bare) {}

  bool null() { return scalar(nullptr); }
  bool boolean(bool value) { return scalar(value); }
  bool number_integer(Json::number_integer_t value) { return scalar(value); }
  bool number_unsigned(Json::number_unsigned_t value) { return scalar(value); }
  bool number_float(double value, const std::string& /*text*/) { return scalar(value); }
  static bool binary(Json::binary_t& /*value*/) { return false; }
  bool start_object(std::size_t /*size*/) { return open(Json::value_t::object); }
  bool start_array(std::size_t /*size*/) { return open(Json::value_t::array); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(const std::string& name) {
    key_ = name;
    return true;
  }

  bool string(const std::string& value) {
    if (table_ == Table::none) return scalar(value);
    count_entry();
    if (table_ == Table::merges && !in_entry_) {
      vocabulary_->merges.push_back(value);
    } else if (table_ == Table::merges) {
      vocabulary_->merges.back().append(field_++ == 0 ? "" : " ").append(value);
    } else {
      require(in_entry_ && field_++ == 0, malformed);
      vocabulary_->pieces.back().text = value;
    }
    return true;
  }

  template <class Exception>
  static bool parse_error(std::size_t /*byte*/, const std::string& /*token*/, const Exception& error) {
    throw error;
  }

 private:
  /// Being read: {piece: id}, [[piece, score]], or merges as ["a b"] or [["a", "b"]].
  enum class Table : std::uint8_t { none, ids, scores, merges };
  static constexpr std::string_view malformed = "an entry of the vocabulary or the merges is malformed";

  /// The fields of a piece or a merge do not count.
  void count_entry() {
    if (!in_entry_) require_entry_limit(++entries_);
  }

  Json& place(Json value) {
    if (open_.empty()) return *document_ = std::move(value);
    Json& parent = *open_.back();
    return parent.is_object() ? parent[key_] = std::move(value) : parent.emplace_back(std::move(value));
  }

  bool scalar(Json value) {
    count_entry();
    if (table_ == Table::none) {
      place(std::move(value));
    } else if (table_ == Table::ids) {
      vocabulary_->pieces.push_back({.text = key_, .id = token_id(value)});
    } else {
      require(table_ == Table::scores && in_entry_ && field_++ == 1 && value.is_number(), malformed);
      vocabulary_->pieces.back().score = value.get<double>();
    }
    return true;
  }

  bool open(Json::value_t type) {
    count_entry();
    const bool is_array = type == Json::value_t::array;
    if (table_ != Table::none) {
      require(table_ != Table::ids && is_array && !in_entry_, malformed);
      in_entry_ = true;
      field_ = 0;
      if (table_ == Table::merges) {
        vocabulary_->merges.emplace_back();
      } else {
        vocabulary_->pieces.push_back({.id = static_cast<std::int32_t>(vocabulary_->pieces.size())});
      }
      return true;
    }
    require(open_.size() < max_json_depth, "nested deeper than the limit of ", max_json_depth);
    if (open_.size() == 1) in_model_ = key_ == "model" && !is_array;
    const bool in_model = in_model_ && open_.size() == 2;
    if (bare_ || (in_model && key_ == "vocab")) {
      table_ = is_array && !bare_ ? Table::scores : Table::ids;
      vocabulary_->pieces.clear();
    } else if (in_model && key_ == "merges") {
      table_ = Table::merges;
    }
    open_.push_back(&place(Json(type)));
    return true;
  }

  bool close() {
    if (std::exchange(in_entry_, false)) {
      require(field_ == 2, malformed);
    } else {
      table_ = Table::none;
      open_.pop_back();
    }
    return true;
  }

  Json* document_;
  Vocabulary* vocabulary_;
  bool bare_;
  std::vector<Json*> open_;
  std::string key_;
  bool in_model_ = false;
  Table table_ = Table::none;
  bool in_entry_ = false;
  int field_ = 0;
  std::size_t entries_ = 0;
};

/// Fills `vocabulary`, and returns the rest of the file, which must be an object.
inline Json read_vocabulary_json(const std::filesystem::path& path, Vocabulary& vocabulary, bool bare) {
  const std::string bytes = read_regular_file(path, max_file_bytes);
  return blaming(path.string(), [&] {
    Json document;
    VocabularyParser parser(document, vocabulary, bare);
    require(Json::sax_parse(bytes, &parser) && document.is_object(), "not a JSON object");
    return document;
  });
}

/// Lines without their LF or CRLF, and without a byte-order mark.
inline std::vector<std::string> read_lines(const std::filesystem::path& path) {
  const std::string bytes = read_regular_file(path, max_file_bytes);
  std::string_view rest = bytes;
  if (rest.starts_with("\xEF\xBB\xBF")) rest.remove_prefix(3);
  std::vector<std::string> lines;
  while (!rest.empty()) {
    std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    if (line.ends_with('\r')) line.remove_suffix(1);
    try {
      require_entry_limit(lines.size() + 1);
      require_utf8(line);
    } catch (const Error& error) {
      fail(path.string(), ":", lines.size() + 1, ": ", error.what());
    }
    lines.emplace_back(line);
  }
  return lines;
}

/// vocab.txt: a piece a line, whose number from 0 is its id.
inline Vocabulary read_wordpiece_files(const std::filesystem::path& folder) {
  Vocabulary vocabulary;
  for (std::string& line : read_lines(folder / "vocab.txt")) {
    const auto id = static_cast<std::int32_t>(vocabulary.pieces.size());
    vocabulary.pieces.push_back({.text = std::move(line), .id = id});
  }
  return vocabulary;
}

/// vocab.json and merges.txt. Only the version line is a comment: a merge may start with '#'.
inline Vocabulary read_bpe_files(const std::filesystem::path& folder) {
  Vocabulary vocabulary;
  read_vocabulary_json(folder / "vocab.json", vocabulary, /*bare=*/true);
  vocabulary.merges = read_lines(folder / "merges.txt");
  std::erase_if(vocabulary.merges,
                [](const std::string& line) { return line.empty() || line.starts_with("#version"); });
  return vocabulary;
}

}  // namespace legere::tokenizing
