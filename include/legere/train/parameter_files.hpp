// A model's parameters to and from a weights file, under the names that a checkpoint gives them.
#pragma once

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "legere/checkpoint/safetensors_writer.hpp"
#include "legere/checkpoint/weights.hpp"
#include "legere/nn/parameters.hpp"

namespace legere {

/// `prefix` goes before each name, so that one file can hold several sets of values.
inline void add_parameters(std::vector<TensorToWrite>& tensors, const nn::ParameterTable& table,
                           const nn::ValueSource& values, const std::string& prefix = "") {
  for (nn::ParameterId id = 0; id < table.size(); ++id) {
    Index first = 0;
    for (const std::string& name : table[id].names) {
      tensors.push_back({prefix + name, table[id].stored_shape(),
                         [values, id, first](std::span<float> out) { values(id, first, out); }});
      first += table[id].part_size();
    }
  }
}

/// Calls `read(part, first, piece)` on each piece of `out` that lies in one of the parameter's named parts.
template <class Read>
void for_each_part(const nn::Parameter& parameter, Index first, std::span<float> out, const Read& read) {
  while (!out.empty()) {
    const Index within = first % parameter.part_size();
    const auto piece = out.first(std::min(std::ssize(out), parameter.part_size() - within));
    read(static_cast<std::size_t>(first / parameter.part_size()), within, piece);
    first += std::ssize(piece);
    out = out.subspan(piece.size());
  }
}

/// A tensor is read from front to back, and its pages are of no use after that.
inline void read_once(const StoredTensor& tensor, Index first, std::span<float> out) {
  tensor.read(first, out);
  if (first + std::ssize(out) == tensor.size()) tensor.release();
}

/// What `add_parameters` wrote. The result must not outlive the table.
inline nn::ValueSource stored_parameters(const Weights& weights, const nn::ParameterTable& table,
                                         const std::string& prefix = "") {
  return [weights, &table, prefix](nn::ParameterId id, Index first, std::span<float> out) {
    for_each_part(table[id], first, out, [&](std::size_t part, Index within, std::span<float> piece) {
      const std::string name = prefix + table[id].names[part];
      const StoredTensor* tensor = weights.find(name);
      require(tensor != nullptr && tensor->shape() == table[id].stored_shape(), weights.source().string(),
              ": lacks ", name, " in this model's shape");
      read_once(*tensor, within, piece);
    });
  };
}

}  // namespace legere
