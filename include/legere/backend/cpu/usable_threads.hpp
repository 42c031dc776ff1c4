// How many threads a process should run. OpenMP respects its affinity, but not a container's CPU quota, and
// threads beyond the quota stop each other at every barrier.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#include "legere/core/tensor.hpp"

namespace legere::cpu {

/// `cores`, or fewer if the process's control group or one above it has a quota, in version 1 or 2.
inline int within_cpu_quota(int cores, const std::filesystem::path& root = "/") {
  Index allowed = cores;
  std::ifstream groups(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  for (std::string group; std::getline(groups, id, ':') && std::getline(groups, controllers, ':') &&
                          std::getline(groups, group);) {
    const bool unified = controllers.empty();
    if (!unified && concat(",", controllers, ",").find(",cpu,") == std::string::npos) continue;
    // A container may have its own group mounted as the root, so folders that are missing are passed over.
    for (auto path = std::filesystem::path(group).relative_path();; path = path.parent_path()) {
      const std::filesystem::path folder = root / "sys/fs/cgroup" / (unified ? "" : "cpu") / path;
      Index quota = 0;  // No limit is "max" or -1.
      Index period = 0;
      std::ifstream(folder / (unified ? "cpu.max" : "cpu.cfs_quota_us")) >> quota >> period;
      if (!unified) std::ifstream(folder / "cpu.cfs_period_us") >> period;
      if (quota > 0 && period > 0) allowed = std::min(allowed, divide_up(quota, period));
      if (path.empty()) break;
    }
  }
  return static_cast<int>(allowed);
}

inline int usable_threads() {
  const int usual = omp_get_max_threads();
  return std::getenv("OMP_NUM_THREADS") != nullptr ? usual : within_cpu_quota(usual);
}

}  // namespace legere::cpu
