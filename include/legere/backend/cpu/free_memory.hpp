// How much more memory this process may take: the least that the system, its container and its limits allow.
#pragma once

#include <sys/resource.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

#include "legere/backend/cpu/control_groups.hpp"
#include "legere/core/tensor.hpp"

namespace legere::cpu {

/// The number after the word `key` in a file of the kernel's; without a key, the file's first.
inline std::optional<Index> kernel_figure(const std::filesystem::path& file, const std::string& key = "") {
  std::ifstream in(file);
  for (std::string word; word != key && in >> word;) continue;
  Index figure = 0;
  return in >> figure ? std::optional(figure) : std::nullopt;
}

/// Cached files do not count as used, since the kernel evicts them before it refuses memory.
inline std::optional<Index> room_in_cgroup(const std::filesystem::path& group) {
  const auto room = [&](const char* limit_file, const char* used_key) -> std::optional<Index> {
    const std::optional<Index> limit = kernel_figure(group / limit_file);
    if (!limit) return std::nullopt;
    return *limit - kernel_figure(group / "memory.stat", used_key).value_or(0);
  };
  const std::optional<Index> version_2 = room("memory.max", "anon");
  return version_2 ? version_2 : room("memory.limit_in_bytes", "total_rss");
}

inline Index free_memory(const std::filesystem::path& root = "/") {
  Index least = std::numeric_limits<Index>::max();
  if (const auto kibibytes = kernel_figure(root / "proc/meminfo", "MemAvailable:")) least = *kibibytes << 10;
  for (const std::filesystem::path& group : control_groups("memory", root))
    least = std::min(least, room_in_cgroup(group).value_or(least));
  if (rlimit limit{}; getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    const Index mapped = kernel_figure(root / "proc/self/status", "VmSize:").value_or(0) << 10;
    least = std::min(least, static_cast<Index>(limit.rlim_cur) - mapped);
  }
  return std::max<Index>(least, 0);
}

}  // namespace legere::cpu
