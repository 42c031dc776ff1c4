// Writing a model as a checkpoint folder that legere and transformers both load.
#pragma once

#include <filesystem>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "legere/checkpoint/safetensors_writer.hpp"
#include "legere/pipeline/network.hpp"

namespace legere {

struct SaveOptions {
  /// A model that legere saved is always replaced. With this, so are other files of the same names.
  bool overwrite = false;
};

namespace detail {

/// legere has no use for a pooler, but transformers' bare encoders expect theirs.
inline void add_pooler(const Network& network, std::vector<TensorToWrite>& tensors) {
  const nn::Architecture& architecture = network.model().architecture();
  const Weights& weights = network.checkpoint().weights;
  for (const char* suffix : {"pooler.dense.weight", "pooler.dense.bias", "pooler.weight", "pooler.bias"}) {
    const std::string name = architecture.in_encoder(suffix);
    if (const StoredTensor* tensor = weights.find(stored_name(weights, architecture, name))) {
      tensors.push_back({name, tensor->shape(), [tensor](std::span<float> out) { tensor->read(0, out); }});
    }
  }
}

inline Json config_to_save(const Network& network, const std::string& transformers_class) {
  const nn::Architecture& architecture = network.model().architecture();
  Json config = network.checkpoint().config.values();
  // The labels of a classifier that the checkpoint once had would set the width of transformers' span head.
  for (const char* key :
       {"_name_or_path", "torch_dtype", "num_labels", "_num_labels", "id2label", "label2id"}) {
    config.erase(key);
  }
  config["architectures"] = {architecture.class_prefix + transformers_class};
  config["dtype"] = "float32";
  if (!architecture.tied_decoder) config["tie_word_embeddings"] = false;
  return config;
}

/// Files are written here first, so a failure (a full disk, say) leaves the destination as it was.
class StagingFolder {
 public:
  explicit StagingFolder(const std::filesystem::path& destination)
      : path_(temporary_sibling(destination / "model")) {
    std::filesystem::create_directories(path_);
  }
  StagingFolder(const StagingFolder&) = delete;
  StagingFolder& operator=(const StagingFolder&) = delete;
  ~StagingFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }

  void move_files_up(bool overwrite) const {
    const std::vector<std::filesystem::path> files{std::filesystem::directory_iterator(path_), {}};
    const auto target = [&](const std::filesystem::path& file) {
      return path_.parent_path() / file.filename();
    };
    for (const auto& file : files) {
      require(overwrite || !std::filesystem::exists(target(file)), target(file).string(),
              ": exists, and is not part of a model that legere saved; choose another folder, or allow "
              "overwriting");
    }
    for (const auto& file : files) std::filesystem::rename(file, target(file));
    sync_folder(path_.parent_path());
  }

 private:
  std::filesystem::path path_;
};

}  // namespace detail

inline void save_checkpoint(const Network& network, const AnyHead& head, Json settings,
                            const std::filesystem::path& folder, const SaveOptions& options) {
  const nn::Model& model = network.model();
  const std::string transformers_class =
      model.fuses() ? "Model" : head.transformers_class(model.architecture());
  std::vector<TensorToWrite> tensors;
  add_parameters(tensors, model.table(), network.values());
  if (transformers_class == "Model") detail::add_pooler(network, tensors);
  settings["format"] = settings_format;
  settings["head"] = head.name;
  if (model.fuses()) settings["fuses_windows"] = true;
  try {
    const detail::StagingFolder staging(folder);
    write_safetensors(staging.path() / "model.safetensors", tensors);
    write_json(staging.path() / "config.json", detail::config_to_save(network, transformers_class));
    write_json(staging.path() / settings_file, settings);
    network.tokenizer().save(staging.path());
    staging.move_files_up(options.overwrite || std::filesystem::exists(folder / settings_file));
  } catch (const std::filesystem::filesystem_error& error) {
    fail(folder.string(), ": cannot save: ", error.code().message());
  }
}

}  // namespace legere
