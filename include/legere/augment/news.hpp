// Reading titled articles from text files, folders of them, tables and JSON.
#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <system_error>
#include <unordered_map>
#include <utility>
#include <vector>

#include "legere/augment/words.hpp"
#include "legere/core/error.hpp"
#include "legere/core/json.hpp"
#include "legere/data/examples.hpp"
#include "legere/data/records.hpp"
#include "legere/data/table.hpp"
#include "legere/data/text_file.hpp"

namespace legere {

struct Article {
  std::string id{};
  std::string title{};
  SharedText text{};

  friend bool operator==(const Article&, const Article&) = default;
};

/// The articles, and an account of all that was left out.
struct News {
  std::vector<Article> articles{};
  std::size_t duplicates = 0;             ///< With the title and the text of an earlier article.
  std::size_t incomplete = 0;             ///< Without a title, or without a text.
  std::size_t other_files = 0;            ///< In a folder: hidden, or not named as text.
  std::vector<std::string> unreadable{};  ///< For each text file of a folder that could not be read, why.
};

/// The fields or columns to read, in any case. An empty name stands for the usual ones.
struct NewsFields {
  std::string title{};
  std::string text{};
};

namespace augmenting {

/// In small letters, and without a final ".gz".
inline std::string extension_of(const std::filesystem::path& file) {
  const auto small = [](std::string text) {  // A file's name need not be UTF-8.
    for (char& c : text) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
    return text;
  };
  const std::string last = small(file.extension().string());
  return last == ".gz" ? small(file.stem().extension().string()) : last;
}

struct NewsFolder {
  std::vector<std::filesystem::path> texts{};  ///< Sorted, so that results do not depend on the file system.
  std::size_t others = 0;
};

inline NewsFolder list_news_folder(const std::filesystem::path& folder) {
  NewsFolder found;
  std::filesystem::path last = folder;
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    last = entry->path();
    const std::string extension = extension_of(last);
    std::error_code broken_link;  // Reading it will say so.
    const std::filesystem::file_status status = entry->status(broken_link);
    const bool hidden = last.filename().string().starts_with('.');
    if (hidden) entry.disable_recursion_pending();
    if (!hidden && is_directory(status) && !entry->is_symlink()) continue;
    if (!hidden && !is_directory(status) && !is_other(status) && (extension == ".txt" || extension.empty())) {
      found.texts.push_back(last);
    } else {
      ++found.others;
    }
  }
  require(!error, last.string(), ": cannot list: ", error.message());
  std::ranges::sort(found.texts);
  return found;
}

inline std::string_view first_line(std::string_view text) {
  return text.substr(0, text.find_first_of("\r\n"));
}

class NewsCollector {
 public:
  explicit NewsCollector(const NewsFields& fields) {
    if (!fields.title.empty()) title_names_ = {lower_case(fields.title)};
    if (!fields.text.empty()) text_names_ = {lower_case(fields.text)};
  }

  void add_source(const std::filesystem::path& source) {
    const std::size_t before = news_.articles.size() + news_.duplicates;
    const std::size_t unreadable = news_.unreadable.size();
    const std::string extension = extension_of(source);
    std::error_code absent;
    const bool is_folder = is_directory(source, absent);
    if (is_folder) {
      add_folder(source);
    } else if (extension == ".txt") {
      add_text_file(source, source.filename());
    } else {
      require(extension != ".tar" && extension != ".tgz" && extension != ".zip", source.string(),
              ": is an archive; unpack it and give the folder");
      add_records(source);
    }
    if (news_.articles.size() + news_.duplicates > before) return;
    if (news_.unreadable.size() > unreadable) fail(news_.unreadable[unreadable]);
    fail(detail::input_name(source), ": holds no article with both a title and a text",
         is_folder ? " (in a folder, an article is a .txt file with its title on the first line)" : "");
  }

  News finish() && { return std::move(news_); }

 private:
  void add(const std::string& id, std::string_view title, std::string_view text) {
    std::vector<std::string> words;
    detail::append_words(words, title);
    Article article{id, "", with_plain_line_ends(trim(text))};
    for (const std::string& word : words) article.title += (article.title.empty() ? "" : " ") + word;
    if (article.title.empty() || article.text.empty()) {
      ++news_.incomplete;
    } else if (!seen_.emplace(article.title, article.text.view()).second) {
      ++news_.duplicates;
    } else {
      while (!ids_.try_emplace(article.id, 1).second) article.id = concat(id, "#", ++ids_[id]);
      news_.articles.push_back(std::move(article));
    }
  }

  void add_text_file(const std::filesystem::path& file, const std::filesystem::path& id) {
    const std::string whole = read_text(file);
    require(!whole.contains('\0'), file.string(), ": holds zero bytes; save the file as UTF-8 text");
    const std::string_view text = trim(whole);
    const std::string_view title = first_line(text);
    add(id.generic_string(), title, text.substr(title.size()));
  }

  void add_folder(const std::filesystem::path& folder) {
    const NewsFolder found = list_news_folder(folder);
    news_.other_files += found.others;
    for (const std::filesystem::path& file : found.texts) {
      try {
        add_text_file(file, file.lexically_relative(folder));
      } catch (const Error& error) {
        news_.unreadable.emplace_back(error.what());
      }
    }
  }

  /// The first of `names` that holds any text; nothing if `record` has none of them. A list holds lines.
  static std::optional<std::string> field(const Json& record, const std::vector<std::string>& names) {
    std::optional<std::string> text;
    for (const std::string& name : names) {
      for (const auto& [key, value] : record.items()) {
        if (lower_case(trim(key)) != name) continue;
        text = value.is_structured() || value.is_null() ? "" : detail::as_text(value, key);
        if (value.is_structured()) {
          for (const Json& line : detail::list_field(record, key.c_str()))
            *text += detail::as_text(line, key) + '\n';
        }
        if (name == "highlights")
          text = std::string(first_line(trim(*text)));  // The nearest thing to a title.
        if (!detail::is_blank(*text)) return text;
      }
    }
    return text;
  }

  void add_records(const std::filesystem::path& file) {
    const std::string name = detail::input_name(file);
    const std::string whole = read_text(file);
    std::size_t position = 0;
    bool has_title = false;
    bool has_text = false;
    std::vector<std::string> first_keys;
    const auto add_record = [&](const std::string& where, const Json& record) {
      detail::reading_at(where, [&] {
        const std::optional<std::string> title = field(record, title_names_);
        const std::optional<std::string> text = field(record, text_names_);
        const std::string id(trim(field(record, {"id"}).value_or("")));
        has_title |= title.has_value();
        has_text |= text.has_value();
        add(id.empty() ? std::to_string(position) : id, title.value_or(""), text.value_or(""));
      });
      if (position++ > 0) return;
      for (const auto& item : record.items()) first_keys.push_back(item.key());
    };
    const bool is_json = extension_of(file).starts_with(".json") || detail::opens_as_json(whole);
    if (is_json) {
      detail::JsonSlice(name, whole).each_record([&](const detail::JsonSlice& slice, const Json& record) {
        add_record(slice.where(), record);
      });
    } else {
      detail::each_table_record(name, whole, add_record);
    }
    if (position == 0 || (has_title && has_text)) return;
    const char* missing = has_title ? "text" : "title";
    fail(name, ": no field or column for the ", missing, " (",
         comma_separated(has_title ? text_names_ : title_names_), ") among ",
         detail::in_quotes(comma_separated(first_keys)), "; name it (--", missing, "-field in the program)",
         is_json ? "" : ", and keep the header on the first row");
  }

  std::vector<std::string> title_names_{"title", "headline", "highlights", "summary", "abstract"};
  std::vector<std::string> text_names_{"text", "article", "body", "content", "document"};
  std::set<std::pair<std::string, std::string_view>> seen_;
  std::unordered_map<std::string, std::size_t> ids_;  ///< How often each has been asked for.
  News news_;
};

}  // namespace augmenting

/// Each source is a folder of text files, one ".txt" file, or a table or JSON ("-" is standard input).
inline News read_news(const std::vector<std::filesystem::path>& sources, const NewsFields& fields = {}) {
  augmenting::NewsCollector collector(fields);
  for (const std::filesystem::path& source : sources) collector.add_source(source);
  return std::move(collector).finish();
}

}  // namespace legere
