// The Linux control groups that limit this process, as a container or a batch scheduler sets them.
#pragma once

#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

#include "legere/core/error.hpp"

namespace legere::cpu {

/// The folders of the process's group and of each above it, in version 1 or 2. Some may not exist, since a
/// container may have its own group mounted as the root.
inline std::vector<std::filesystem::path> control_groups(std::string_view controller,
                                                         const std::filesystem::path& root) {
  std::vector<std::filesystem::path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  for (std::string group; std::getline(groups, id, ':') && std::getline(groups, controllers, ':') &&
                          std::getline(groups, group);) {
    const bool unified = controllers.empty();
    if (!unified && !concat(",", controllers, ",").contains(concat(",", controller, ","))) continue;
    for (auto path = std::filesystem::path(group).relative_path();; path = path.parent_path()) {
      folders.push_back(root / "sys/fs/cgroup" / (unified ? "" : controller) / path);
      if (path.empty()) break;
    }
  }
  return folders;
}

}  // namespace legere::cpu
