// Parts of speech for English without training: a list of function words, then capitals, endings and the
// word before.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "legere/augment/conllu.hpp"
#include "legere/augment/words.hpp"

namespace legere::augmenting {

inline const std::unordered_map<std::string_view, PartOfSpeech>& english_words() {
  using enum PartOfSpeech;
  static const auto table = [] {
    std::unordered_map<std::string_view, PartOfSpeech> words;
    const auto add = [&](PartOfSpeech tag, std::string_view list) {
      for (const std::string_view word : split_words(list)) words.emplace(word, tag);
    };
    add(det, "a all an another any both each either every neither no some the these this those");
    add(pron,
        "anyone anything everyone everything he her hers herself him himself his i it its itself me mine my "
        "myself "
        "nobody nothing our ours she someone something that their theirs them themselves there they us we "
        "what "
        "which who whom whose you your yours yourself");
    add(adp,
        "about above across after against along amid among around as at before behind below between beyond "
        "by "
        "despite down during for from in inside into like near of off on onto out outside over per since "
        "than through toward towards under until up upon via with within without");
    add(aux,
        "am are be been being can could did do does had has have is may might must shall should was were "
        "will would");
    add(cconj, "and but nor or &");
    add(sconj, "although because if though unless whereas whether while");
    add(part, "not to 's \u2019s");
    add(num, "one two three four five six seven eight nine ten hundred thousand million billion");
    add(intj, "hello hi oh please yes");
    add(adv,
        "again ago ahead almost already also always away back even ever far here how however just never now "
        "often "
        "only so soon still then together too very well when where why yet");
    add(adj,
        "bad best better big early few first free full good great high large last little long low major many "
        "more "
        "most much new next old other own real same second small strong such third top worst young");
    add(verb,
        "became become began bring brought came come find found gave get gets give gives go goes gone got "
        "held keep "
        "knew know known left let lost made make makes met paid put ran said saw say says see seen sees sent "
        "sold "
        "take taken takes tell tells think thought told took want wants went won wrote");
    return words;
  }();
  return table;
}

/// `before` is the word before in small letters, with its tag.
inline PartOfSpeech english_tag(std::string_view word, std::string_view before, PartOfSpeech tag_before) {
  using enum PartOfSpeech;
  const std::string lower = lower_case(word);
  const Capitals capitals = capitals_of(word);
  const auto listed = english_words().find(lower);
  if (listed != english_words().end() && word != "US") return listed->second;
  if (word.empty() || !is_in_word(code_point_at(word, 0).value)) return punct;
  if (tokenizing::is_number(code_point_at(word, 0).value)) return num;
  if (capitals != Capitals::none) return propn;

  const auto ends = [&](std::initializer_list<std::string_view> endings) {
    return std::ranges::any_of(
        endings, [&](std::string_view e) { return lower.size() > e.size() + 2 && lower.ends_with(e); });
  };
  const auto follows = [&](std::initializer_list<std::string_view> words) {
    return std::ranges::contains(words, before);
  };
  if (ends({"ly"})) return adv;
  if (ends({"tion", "sion", "ment", "ness", "ity", "ship", "ism"})) return noun;
  if (ends({"able", "ible", "al", "ful", "ic", "ive", "less", "ous"})) return adj;
  if (ends({"ed"})) return tag_before == det ? adj : verb;
  if (ends({"ing"})) return tag_before == det || tag_before == adj ? noun : verb;
  if (follows({"to", "can", "could", "may", "might", "must", "should", "will", "would", "not", "i", "you",
               "he", "she", "it", "we", "they", "who"}))
    return verb;
  return tag_before == propn && ends({"s"}) ? verb : noun;  // Headlines: "Labour chooses Manchester".
}

inline std::vector<PartOfSpeech> english_tags(std::span<const std::string> words) {
  std::vector<PartOfSpeech> tags;
  std::string before;
  for (const std::string& word : words) {
    tags.push_back(english_tag(word, before, tags.empty() ? PartOfSpeech::punct : tags.back()));
    before = lower_case(word);
  }
  return tags;
}

}  // namespace legere::augmenting
