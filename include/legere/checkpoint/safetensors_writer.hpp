// Writing fp32 tensors as a safetensors file that transformers loads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "legere/checkpoint/bytes.hpp"
#include "legere/checkpoint/safetensors_reader.hpp"
#include "legere/checkpoint/tensor_layout.hpp"
#include "legere/core/error.hpp"
#include "legere/core/file.hpp"
#include "legere/core/json.hpp"

namespace legere {

struct TensorToWrite {
  std::string name{};
  std::vector<std::int64_t> shape{};
  std::function<void(std::span<float>)> fill{};  ///< Writes every element, in row-major order.
};

/// Holds one tensor in memory at a time, and calls each `fill` once, in order. The file appears whole or not
/// at all, and a Weights that maps the file it replaces keeps its old values.
inline void write_safetensors(const std::filesystem::path& file, const std::vector<TensorToWrite>& tensors) {
  namespace format = detail::weight_files;
  Json entries = {{format::metadata_key, {{"format", "pt"}}}};
  std::vector<std::size_t> sizes;
  std::size_t begin = 0;
  for (const TensorToWrite& tensor : tensors) {
    require(!entries.contains(tensor.name), file.string(), ": the name ", detail::in_quotes(tensor.name),
            " is used twice");
    sizes.push_back(static_cast<std::size_t>(format::count_elements(tensor.name, tensor.shape)));
    const std::size_t end = begin + sizes.back() * sizeof(float);
    entries[tensor.name] = {{"dtype", "F32"}, {"shape", tensor.shape}, {"data_offsets", {begin, end}}};
    begin = end;
  }

  // The format lets the header end in spaces. They put the data on a cache line.
  constexpr std::size_t alignment = 64;
  std::string header = reading_json(file.string(), [&] { return entries.dump(); });
  header.append(alignment - (sizeof(std::uint64_t) + header.size()) % alignment, ' ');
  const std::uint64_t header_size = header.size();

  AtomicFile out(file);
  out.write({reinterpret_cast<const char*>(&header_size), sizeof(header_size)});
  out.write(header);
  std::vector<float> values;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    values.assign(sizes[i], 0.0F);
    tensors[i].fill(values);
    if (!values.empty()) out.write({reinterpret_cast<const char*>(values.data()), sizes[i] * sizeof(float)});
  }
  out.commit();
}

}  // namespace legere
