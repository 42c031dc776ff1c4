// Which files of a checkpoint hold its weights: one file, or the shards that an index names.
#pragma once

#include <array>
#include <cstddef>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "legere/checkpoint/bytes.hpp"
#include "legere/checkpoint/mapped_file.hpp"
#include "legere/core/error.hpp"
#include "legere/core/json.hpp"

namespace legere::detail::weight_files {

/// In the order in which transformers prefers them.
inline constexpr std::array<std::string_view, 4> weight_file_names{
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"};
inline constexpr std::string_view any_weight_file = "model.safetensors, pytorch_model.bin or index of shards";

inline constexpr std::size_t max_index_size = std::size_t{16} << 20;

inline bool is_index(const std::filesystem::path& file) { return file.extension() == ".json"; }

/// A clone made without Git LFS has three lines of text in place of each large file.
inline void refuse_lfs_pointer(const MappedFile& file) {
  require(!file.bytes().starts_with("version https://git-lfs"), file.path().string(),
          ": a Git LFS pointer, not the file itself; run `git lfs pull` in its folder");
}

/// The names of the tensors in each shard, by the shard's file name.
inline std::map<std::string, std::vector<std::string>> read_index(const std::filesystem::path& path) {
  const MappedFile file(path);
  refuse_lfs_pointer(file);
  require(file.bytes().size() <= max_index_size, path.string(), ": larger than the limit of ",
          max_index_size >> 20, " MiB");
  const Json index = parse_json(file.bytes(), path.string());
  std::map<std::string, std::vector<std::string>> shards;
  reading_json(path.string(), [&] {
    for (const auto& [tensor, shard] : index.at("weight_map").get_ref<const Json::object_t&>()) {
      shards[shard.get<std::string>()].push_back(tensor);
    }
  });
  constexpr std::string_view forbidden("/\\\n\r\0", 5);
  for (const auto& [shard, tensors] : shards) {
    require(!shard.empty() && shard != "." && shard != ".." &&
                shard.find_first_of(forbidden) == std::string::npos,
            path.string(), ": the shard ", in_quotes(shard), " is not a file beside the index");
  }
  return shards;
}

}  // namespace legere::detail::weight_files
