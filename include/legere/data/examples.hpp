// The two kinds of question that legere answers: cloze (pick an option) and span (pick a piece of the text).
#pragma once

#include <concepts>
#include <cstddef>
#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "legere/core/error.hpp"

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

struct SpanExample {
  std::string id{};
  std::string question{};
  SharedText context{};
  std::optional<std::vector<GoldAnswer>> answers{};  ///< Absent: unlabelled. Empty: unanswerable.
  /// Oldest turn first. A `question` beside it is the user's next turn.
  std::vector<Turn> dialogue{};

  friend bool operator==(const SpanExample&, const SpanExample&) = default;
};

}  // namespace legere
