// What is wrong with a data set, or leaks from it into another, as far as that shows without a model.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "legere/data/dialogue.hpp"
#include "legere/data/labels.hpp"

namespace legere {

struct Audit {
  std::size_t passages = 0;  ///< Distinct ones.
  std::size_t unlabelled = 0;
  std::size_t unanswerable = 0;
  std::vector<std::string> faults{};         ///< A message for each example that training would refuse.
  std::optional<OffsetUnit> fitting_unit{};  ///< If some offsets do not fit, a unit in which all would.
  std::vector<std::string> repeated_ids{};
  std::vector<std::string> equal_options{};  ///< The ids of questions that list an option twice.
};

/// The ids of a dev set's examples that a training set gives away.
struct Leaks {
  std::vector<std::string> shared_passages{};
  std::vector<std::string> shared_questions{};
  std::vector<std::string> shared_examples{};  ///< The same question on the same passage.
};

namespace detail {

inline void audit_one(const ClozeExample& example, Audit& audit) {
  audit.unlabelled += example.label ? 0 : 1;
  if (std::unordered_set<std::string_view>(example.options.begin(), example.options.end()).size() <
      example.options.size())
    audit.equal_options.push_back(example.id);
  naming_example(example.id, [&] {
    find_blank(example.question);
    require(
        std::ranges::none_of(example.options, [](const std::string& option) { return trim(option).empty(); }),
        "an option is blank");
  });
}

inline void audit_one(const SpanExample& example, Audit& audit) {
  naming_example(example.id, [&] {
    require_within(example.context, example.boundaries);
    for (const Document& other : example.other_documents) require_within(other.text, other.boundaries);
  });
  if (!example.answers) {
    ++audit.unlabelled;
  } else if (example.answers->empty()) {
    ++audit.unanswerable;
  } else {
    locate_answer(example);
  }
}

inline std::string question_text(const ClozeExample& example) { return std::string(trim(example.question)); }
inline std::string question_text(const SpanExample& example) {
  return std::string(trim(question_of(example).text));
}

}  // namespace detail

template <class Example>
Audit audit(const std::vector<Example>& examples) {
  Audit found;
  std::unordered_set<std::string_view> passages;
  std::unordered_map<std::string_view, int> uses_of_id;
  for (const Example& example : examples) {
    passages.insert(example.context);
    if (++uses_of_id[example.id] == 2) found.repeated_ids.push_back(example.id);
    try {
      detail::audit_one(example, found);
    } catch (const Error& error) {
      found.faults.emplace_back(error.what());
    }
  }
  found.passages = passages.size();
  if constexpr (std::is_same_v<Example, SpanExample>) {
    if (const auto unit = fitting_offset_unit(examples); unit != OffsetUnit::code_points)
      found.fitting_unit = unit;
  }
  return found;
}

/// Texts are compared without the white space at their ends.
template <class Example>
Leaks find_leaks(const std::vector<Example>& train, const std::vector<Example>& dev) {
  std::unordered_map<std::string_view, std::unordered_set<std::string>> questions_on;
  std::unordered_set<std::string> questions;
  for (const Example& example : train)
    questions_on[trim(example.context)].insert(*questions.insert(detail::question_text(example)).first);
  Leaks leaks;
  for (const Example& example : dev) {
    const std::string question = detail::question_text(example);
    if (questions.contains(question)) leaks.shared_questions.push_back(example.id);
    const auto passage = questions_on.find(trim(example.context));
    if (passage == questions_on.end()) continue;
    leaks.shared_passages.push_back(example.id);
    if (passage->second.contains(question)) leaks.shared_examples.push_back(example.id);
  }
  return leaks;
}

}  // namespace legere
