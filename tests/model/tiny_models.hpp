// The tiny checkpoints of tests/fixtures/models, and pipelines over them.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "legere/legere.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"

namespace legere::test {

inline std::filesystem::path tiny(const std::string& family) { return fixture("models/" + family); }

inline std::vector<ClozeExample> tiny_cloze() { return read_cloze(fixture("models/cloze.jsonl")); }
inline std::vector<SpanExample> tiny_span() { return read_span(fixture("models/span.jsonl")); }

template <class H>
auto tiny_examples() {
  if constexpr (SpanHead<H>) {
    return tiny_span();
  } else {
    return tiny_cloze();
  }
}

/// With the settings that tests/oracles/make_model_fixtures.py uses.
template <class H, class B = Cpu<Fp32>, class I = DefaultLongInput<H>>
auto load_tiny(const std::filesystem::path& folder, const B& backend = {}) {
  H head;
  if constexpr (SpanHead<H>) head = {.max_answer_length = 64, .no_answer = false, .whole_words = false};
  return Pipeline<AutoEncoder, H, B, I>::load(folder, head, backend, I{.max_length = 72, .overlap = 12},
                                              Adam{.epsilon = 1e-6, .weight_decay = 0.5});
}

/// Each option's logit, or each question's best span score.
inline std::vector<double> outputs_of(const std::vector<Choice>& choices) {
  std::vector<double> logits;
  for (const Choice& choice : choices) logits.append_range(choice.logits);
  return logits;
}

inline std::vector<double> outputs_of(const std::vector<Answer>& answers) {
  std::vector<double> scores(answers.size());
  std::ranges::transform(answers, scores.begin(), &Answer::score);
  return scores;
}

inline std::vector<double> values_of(const Weights& weights, const std::string& name) {
  const StoredTensor* tensor = weights.find(name);
  require(tensor != nullptr, "no tensor ", name);
  std::vector<float> values(tensor->size());
  tensor->read(0, values);
  return {values.begin(), values.end()};
}

inline double largest_difference(std::span<const double> a, std::span<const double> b) {
  require(a.size() == b.size() && !a.empty(), "cannot compare ", a.size(), " values with ", b.size());
  double largest = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    if (!(std::abs(a[i] - b[i]) <= largest)) largest = std::abs(a[i] - b[i]);
  }
  return largest;
}

inline double distance(std::span<const double> a, std::span<const double> b = {}) {
  double sum = 0;
  for (std::size_t i = 0; i < a.size(); ++i) sum += std::pow(a[i] - (b.empty() ? 0 : b[i]), 2);
  return std::sqrt(sum);
}

/// A tiny checkpoint's copy, in which `change` may rename, alter or drop each tensor (by clearing its name).
inline void copy_changed(const std::string& family, const std::filesystem::path& to,
                         const std::function<void(std::string& name, std::vector<double>& values)>& change) {
  std::filesystem::copy(tiny(family), to);
  const Weights weights = Weights::open(tiny(family));
  std::vector<TensorToWrite> tensors;
  for (std::string name : weights.names()) {
    const std::vector<Index> shape = weights.find(name)->shape();
    std::vector<double> values = values_of(weights, name);
    change(name, values);
    if (!name.empty())
      tensors.push_back(
          {name, shape, [values](std::span<float> out) { std::ranges::copy(values, out.begin()); }});
  }
  write_safetensors(to / "model.safetensors", tensors);
}

inline void change_config(const std::filesystem::path& file, const Json& changes) {
  Json config = read_json(file);
  config.update(changes);
  write_json(file, config);
}

}  // namespace legere::test
