// A checkpoint folder, opened: its config, legere's own settings, its tokenizer and its mapped weights.
#pragma once

#include <filesystem>
#include <string>

#include "legere/checkpoint/config.hpp"
#include "legere/checkpoint/hub.hpp"
#include "legere/checkpoint/weights.hpp"
#include "legere/task/kinds.hpp"
#include "legere/text/tokenizer.hpp"

namespace legere {

inline constexpr const char* settings_file = "legere.json";
inline constexpr int settings_format = 1;

struct Checkpoint {
  std::string name;  ///< As the user gave it.
  Config config;
  Config settings;  ///< Empty unless legere saved the model.
  Tokenizer tokenizer;
  Weights weights;

  static Checkpoint open(const std::string& folder_or_id, const ProgressCallback& on_progress = {}) {
    const std::filesystem::path folder = resolve_checkpoint(folder_or_id, on_progress);
    const Config config(folder / "config.json");
    const Config settings =
        std::filesystem::exists(folder / settings_file) ? Config(folder / settings_file) : Config();
    settings.require_format(settings_format);
    return {folder_or_id, config, settings, Tokenizer::load(folder), Weights::open(folder)};
  }

  /// Settings saved for the other task say nothing about this one.
  Config settings_for(Task task) const {
    return settings.get<std::string>("task", "") == name_of(task) ? settings : Config();
  }
};

}  // namespace legere
