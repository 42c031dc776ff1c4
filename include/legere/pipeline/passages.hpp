// What is made of each passage, made once for all its questions, in whatever order they come.
#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "legere/data/examples.hpp"

namespace legere {

/// It lets go of a passage at its last question, so memory holds few where a passage's questions are
/// neighbours.
template <class Prepared>
class Passages {
 public:
  /// The examples must outlive it.
  template <class Example>
  explicit Passages(std::span<const Example> examples) {
    for (const Example& example : examples) {
      for (std::size_t i = 0; i < count_documents(example); ++i)
        ++slots_[document_of(example, i).view()].uses_left;
    }
  }

  template <class Prepare>
  std::shared_ptr<const Prepared> get(std::string_view text, const Prepare& prepare) {
    Slot& slot = slots_.at(text);
    if (!slot.prepared) slot.prepared = std::make_shared<const Prepared>(prepare());
    return --slot.uses_left > 0 ? slot.prepared : std::exchange(slot.prepared, nullptr);
  }

 private:
  struct Slot {
    std::size_t uses_left = 0;
    std::shared_ptr<const Prepared> prepared;
  };

  std::unordered_map<std::string_view, Slot> slots_;
};

}  // namespace legere
