// The tensors of a checkpoint folder, by name. Opening checks the files' structure and reads no tensor.
#pragma once

#include <algorithm>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "legere/checkpoint/bytes.hpp"
#include "legere/checkpoint/mapped_file.hpp"
#include "legere/checkpoint/safetensors_reader.hpp"
#include "legere/checkpoint/stored_tensor.hpp"
#include "legere/checkpoint/torch_reader.hpp"
#include "legere/checkpoint/weight_index.hpp"
#include "legere/core/error.hpp"

namespace legere {
namespace detail::weight_files {

using TensorsByName = std::map<std::string, StoredTensor, std::less<>>;

/// Checkpoints converted from TensorFlow call a norm's weight gamma and its bias beta.
inline std::string modern_name(const std::string& name) {
  const std::string owner = name.substr(0, name.rfind('.'));
  if (name.ends_with(".gamma")) return owner + ".weight";
  if (name.ends_with(".beta")) return owner + ".bias";
  return name;
}

inline TensorsByName read_weight_file(const std::filesystem::path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  refuse_lfs_pointer(*file);
  TensorsByName tensors;
  try {
    const auto parse = path.extension() == ".safetensors" ? parse_safetensors : parse_torch;
    for (TensorLayout& layout : parse(file->bytes())) {
      const std::string name = modern_name(layout.name);
      require(tensors.try_emplace(name, file, std::move(layout)).second, "two tensors are named ",
              in_quotes(name));
    }
  } catch (const Error& error) {
    // The JSON parser quotes the last token, which may be the whole header.
    fail(path.string(), ": ", std::string_view(error.what()).substr(0, 1000));
  }
  file->release(file->bytes());  // The system maps the pages around each header that was read.
  return tensors;
}

inline TensorsByName read_shards(const std::filesystem::path& index) {
  TensorsByName tensors;
  for (const auto& [shard, names] : read_index(index)) {
    const std::filesystem::path path = index.parent_path() / shard;
    TensorsByName in_shard = read_weight_file(path);
    for (const std::string& name : names) {
      auto tensor = in_shard.extract(modern_name(name));
      require(!tensor.empty(), path.native(), ": lacks tensor ", in_quotes(name),
              ", which the index puts there");
      require(tensors.insert(std::move(tensor)).inserted, index.native(), ": two tensors are named ",
              in_quotes(modern_name(name)));
    }
  }
  return tensors;
}

inline std::filesystem::path find_weight_file(const std::filesystem::path& folder) {
  std::error_code ignored;
  require(std::filesystem::is_directory(folder, ignored), folder.string(), ": no such folder");
  for (const std::string_view name : weight_file_names) {
    // A broken link counts, so that it is reported rather than passed over.
    if (std::filesystem::exists(std::filesystem::symlink_status(folder / name, ignored)))
      return folder / name;
  }
  fail(folder.string(), ": has no ", any_weight_file);
}

}  // namespace detail::weight_files

/// Immutable and cheap to copy. The files stay mapped while a copy lives, and must not be changed in place.
class Weights {
 public:
  static Weights open(const std::filesystem::path& folder) {
    return open_file(detail::weight_files::find_weight_file(folder));
  }

  /// A weights file, or the index of several.
  static Weights open_file(const std::filesystem::path& source) {
    namespace files = detail::weight_files;
    return Weights(
        {source, files::is_index(source) ? files::read_shards(source) : files::read_weight_file(source)});
  }

  /// Null if there is none. Names are as stored, but a final .gamma reads .weight and a final .beta .bias.
  const StoredTensor* find(std::string_view name) const {
    const auto found = contents_->tensors.find(name);
    return found == contents_->tensors.end() ? nullptr : &found->second;
  }

  /// Sorted.
  std::vector<std::string> names() const {
    std::vector<std::string> names;
    names.reserve(contents_->tensors.size());
    for (const auto& [name, tensor] : contents_->tensors) names.push_back(name);
    return names;
  }

  /// The weights file, or the index of the shards.
  const std::filesystem::path& source() const { return contents_->source; }

 private:
  struct Contents {
    std::filesystem::path source;
    detail::weight_files::TensorsByName tensors;
  };

  explicit Weights(Contents contents) : contents_(std::make_shared<const Contents>(std::move(contents))) {}

  std::shared_ptr<const Contents> contents_;
};

}  // namespace legere
