// The two kinds of question that legere answers: cloze (pick an option) and span (pick a piece of the text).
#pragma once

#include <concepts>
#include <cstddef>
#include <memory>
#include <optional>
#include <ostream>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "legere/core/error.hpp"
#include "legere/core/utf8.hpp"

namespace legere {

/// An immutable string whose copies share their bytes, so a passage is held once for all its questions.
class SharedText {
 public:
  SharedText() = default;
  SharedText(std::string text) : text_(std::make_shared<const std::string>(std::move(text))) {}
  SharedText(std::string_view text) : SharedText(std::string(text)) {}
  SharedText(const char* text) : SharedText(std::string(text)) {}

  const std::string& str() const {
    static const std::string nothing;
    return text_ ? *text_ : nothing;
  }
  /// Valid for as long as any copy lives.
  std::string_view view() const { return str(); }
  operator std::string_view() const { return view(); }

  std::size_t size() const { return view().size(); }
  bool empty() const { return view().empty(); }
  std::string_view substr(std::size_t begin, std::size_t count = std::string_view::npos) const {
    return view().substr(begin, count);
  }

  template <std::convertible_to<std::string_view> Text>
  bool operator==(const Text& other) const {
    return view() == std::string_view(other);
  }
  friend std::ostream& operator<<(std::ostream& out, const SharedText& text) { return out << text.view(); }

 private:
  std::shared_ptr<const std::string> text_;
};

/// Marks the blank in a cloze question.
inline constexpr std::string_view placeholder = "@placeholder";

/// The byte at which a cloze question's one placeholder starts.
inline std::size_t find_blank(std::string_view question) {
  const std::size_t at = question.find(placeholder);
  require(at != std::string_view::npos, "the question has no ", placeholder);
  require(question.find(placeholder, at + 1) == std::string_view::npos, "the question has more than one ",
          placeholder);
  return at;
}

struct ClozeExample {
  std::string id{};
  std::string question{};  ///< Holds `placeholder` once.
  SharedText context{};
  std::vector<std::string> options{};
  std::optional<std::size_t> label{};  ///< The right option, from 0.
  std::string domain{};                ///< A name by which a report groups examples.

  friend bool operator==(const ClozeExample&, const ClozeExample&) = default;
};

struct GoldAnswer {
  std::string text{};
  std::optional<std::size_t> start{};  ///< In code points; absent if the file gives only the text.

  friend bool operator==(const GoldAnswer&, const GoldAnswer&) = default;
};

struct Turn {
  std::string role{};  ///< "user" or "agent", for a model trained on Doc2Dial.
  std::string utterance{};

  friend bool operator==(const Turn&, const Turn&) = default;
};

/// A further passage in which to seek an answer. The fields are as `context` and `boundaries` below.
struct Document {
  SharedText text{};
  std::vector<TextRange> boundaries{};

  friend bool operator==(const Document&, const Document&) = default;
};

struct SpanExample {
  std::string id{};
  std::string question{};
  SharedText context{};
  std::optional<std::vector<GoldAnswer>> answers{};  ///< Absent: unlabelled. Empty: unanswerable.
  /// Oldest turn first. A `question` beside it is the user's next turn.
  std::vector<Turn> dialogue{};
  /// Pieces of `context`, in code points. An answer starts where one starts, and ends where one ends.
  std::vector<TextRange> boundaries{};
  std::vector<Document> other_documents{};  ///< Searched too. Gold answers stand in `context`.
  std::string domain{};                     ///< A name by which a report groups examples.

  friend bool operator==(const SpanExample&, const SpanExample&) = default;
};

inline std::size_t count_documents(const ClozeExample& /*has one*/) { return 1; }
inline std::size_t count_documents(const SpanExample& example) { return 1 + example.other_documents.size(); }
inline const SharedText& document_of(const ClozeExample& example, std::size_t /*0*/) {
  return example.context;
}

/// Document 0 is `context`.
inline const SharedText& document_of(const SpanExample& example, std::size_t number) {
  require(number < count_documents(example), "there is no document ", number);
  return number == 0 ? example.context : example.other_documents[number - 1].text;
}

/// The bytes of its question and documents, as a measure of the work that it takes.
template <class Example>
std::size_t text_size(const Example& example) {
  std::size_t bytes = example.question.size();
  for (std::size_t i = 0; i < count_documents(example); ++i) bytes += document_of(example, i).size();
  return bytes;
}

/// Throws unless each range, in code points, lies in the text.
inline void require_within(std::string_view text, std::span<const TextRange> boundaries) {
  const std::size_t length = boundaries.empty() ? 0 : count_code_points(text);
  for (const auto [begin, end] : boundaries) {
    require(begin <= end && end <= length, "the boundaries [", begin, ", ", end,
            "] are not a piece of a text of ", length, " characters");
  }
}

}  // namespace legere
