// The parts of speech of Universal Dependencies, and reading them from its CoNLL-U files.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "legere/augment/words.hpp"
#include "legere/core/error.hpp"
#include "legere/core/utf8.hpp"
#include "legere/data/strings.hpp"
#include "legere/data/text_file.hpp"

namespace legere {

/// The content words come first, up to `adv`.
enum class PartOfSpeech {
  noun,
  propn,
  verb,
  adj,
  adv,
  adp,
  aux,
  cconj,
  det,
  intj,
  num,
  part,
  pron,
  punct,
  sconj,
  sym,
  x
};

/// In the order of `PartOfSpeech`.
inline constexpr auto part_of_speech_names =
    std::to_array<std::string_view>({"NOUN", "PROPN", "VERB", "ADJ", "ADV", "ADP", "AUX", "CCONJ", "DET",
                                     "INTJ", "NUM", "PART", "PRON", "PUNCT", "SCONJ", "SYM", "X"});

struct TaggedSentence {
  std::vector<std::string> words{};
  std::vector<PartOfSpeech> tags{};
};

/// The FORM and UPOS columns. Ranges (1-2) and empty nodes (8.1) are not words, and are passed over.
inline std::vector<TaggedSentence> read_conllu(const std::filesystem::path& file) {
  const std::string name = detail::input_name(file);
  const std::string text = augmenting::with_plain_line_ends(read_text(file));
  const auto take = [](std::string_view& rest, char separator) {
    const std::string_view piece = rest.substr(0, rest.find(separator));
    rest.remove_prefix(std::min(piece.size() + 1, rest.size()));
    return trim(piece);
  };
  std::vector<TaggedSentence> sentences;
  std::size_t number = 0;
  for (std::string_view rest = text; !rest.empty();) {
    std::string_view line = take(rest, '\n');
    ++number;
    if (line.starts_with(detail::byte_order_mark)) line.remove_prefix(detail::byte_order_mark.size());
    if (line.empty() || line.starts_with('#')) continue;
    require(std::ranges::count(line, '\t') == 9, name, ":", number,
            ": not CoNLL-U, which has ten columns with tabs between them");
    const std::string_view id = take(line, '\t');
    const std::string_view word = take(line, '\t');
    take(line, '\t');
    const std::string_view tag = take(line, '\t');
    if (id.find_first_of("-.") != std::string_view::npos) continue;
    const auto* found = std::ranges::find(part_of_speech_names, tag);
    if (found == part_of_speech_names.end()) {
      fail(name, ":", number, ": column 4 holds ", detail::in_quotes(tag), ", which is not one of ",
           comma_separated(part_of_speech_names));
    }
    require(!word.empty(), name, ":", number, ": column 2 holds no word");
    if (id == "1" || sentences.empty()) sentences.emplace_back();
    sentences.back().words.emplace_back(word);
    sentences.back().tags.push_back(static_cast<PartOfSpeech>(found - part_of_speech_names.begin()));
  }
  require(!sentences.empty(), name, ": holds no tagged words");
  return sentences;
}

}  // namespace legere
