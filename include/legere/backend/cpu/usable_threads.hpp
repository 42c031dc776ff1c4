// How many threads a process should run. OpenMP respects its affinity, but not a container's CPU quota, and
// threads beyond the quota stop each other at every barrier.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "legere/backend/cpu/control_groups.hpp"
#include "legere/core/tensor.hpp"

namespace legere::cpu {

/// `cores`, or fewer if the process's control group or one above it has a quota, in version 1 or 2.
inline int within_cpu_quota(int cores, const std::filesystem::path& root = "/") {
  Index allowed = cores;
  for (const std::filesystem::path& group : control_groups("cpu", root)) {
    Index quota = 0;  // No limit is "max" or -1.
    Index period = 0;
    std::ifstream(group / "cpu.max") >> quota >> period;
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
    if (quota > 0 && period > 0) allowed = std::min(allowed, divide_up(quota, period));
  }
  return static_cast<int>(allowed);
}

inline int usable_threads() {
  const int usual = omp_get_max_threads();
  return std::getenv("OMP_NUM_THREADS") != nullptr ? usual : within_cpu_quota(usual);
}

}  // namespace legere::cpu
