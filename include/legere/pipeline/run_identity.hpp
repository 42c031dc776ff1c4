// What makes a training run the same run: its settings by name, and fingerprints of its data and weights.
// They guard against mistakes, not against forgery.
#pragma once

#include <zlib.h>

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "legere/pipeline/network.hpp"

namespace legere {

class Fingerprint {
 public:
  Fingerprint& add(std::string_view text) {
    const std::uint64_t size = text.size();  // Or moving a letter from one text to the next would not show.
    return add_bytes(&size, sizeof size).add_bytes(text.data(), text.size());
  }

  Fingerprint& add(const ClozeExample& example) {
    add(example.id).add(example.question).add(example.context.view()).add(concat(example.label.value_or(-1)));
    for (const std::string& option : example.options) add(option);
    return *this;
  }

  Fingerprint& add(const SpanExample& example) {
    add(example.id).add(example.question).add(example.context.view());
    for (const Document& other : example.other_documents) add(other.text.view());
    for (const Turn& turn : example.dialogue) add(turn.role).add(turn.utterance);
    for (const GoldAnswer& answer : example.answers.value_or(std::vector<GoldAnswer>{}))
      add(answer.text).add(concat(answer.start.value_or(-1)));
    return *this;
  }

  template <class Example>
  static std::string of(std::span<const Example> examples) {
    Fingerprint fingerprint;
    for (const Example& example : examples) fingerprint.add(example);
    return fingerprint.text();
  }

  /// Apart from the texts', since only some runs read them.
  static std::string of_boundaries(std::span<const SpanExample> examples) {
    Fingerprint fingerprint;
    const auto add_list = [&](std::span<const TextRange> list) {
      fingerprint.add(concat(list.size())).add_bytes(list.data(), list.size_bytes());
    };
    for (const SpanExample& example : examples) {
      add_list(example.boundaries);
      for (const Document& other : example.other_documents) add_list(other.boundaries);
    }
    return fingerprint.text();
  }

  /// Of the tensors that the checkpoint has; new ones follow from the seed.
  static std::string of_weights(const Network& network) {
    const nn::ParameterTable& table = network.model().table();
    const nn::ValueSource values = network.starting_values({});
    Fingerprint fingerprint;
    std::vector<float> piece(1 << 16);
    for (nn::ParameterId id = 0; id < table.size(); ++id) {
      if (std::ranges::contains(network.missing_tensors(), table[id].names.front())) continue;
      for (Index first = 0; first < table[id].size(); first += std::ssize(piece)) {
        const auto used = std::span(piece).first(std::min(std::ssize(piece), table[id].size() - first));
        values(id, first, used);
        fingerprint.add_bytes(used.data(), used.size_bytes());
      }
    }
    return fingerprint.text();
  }

  std::string text() const { return concat("#", std::hex, crc_); }

 private:
  Fingerprint& add_bytes(const void* bytes, std::size_t size) {
    if (size > 0) crc_ = crc32_z(crc_, static_cast<const Bytef*>(bytes), size);
    return *this;
  }

  uLong crc_ = 0;
};

/// Adds a policy's name under `axis`, and its settings after that.
inline void add_policy(Json& identity, const std::string& axis, const std::string& name,
                       const Json& settings) {
  identity[axis] = name;
  for (const auto& [key, value] : settings.items()) identity[name + " " + key] = value;
}

}  // namespace legere
