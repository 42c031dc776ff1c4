// Running under mpirun. Every rank runs the same command; the first alone prints and writes.
#pragma once

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <string_view>

#include "legere/core/ranks.hpp"

namespace legere::cli {

inline Ranks ranks;  // Set once, before any command runs.

/// By what the launchers of Open MPI, MPICH and Slurm tell their processes.
inline bool launched_as_several() {
  for (const char* variable : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    if (const char* size = std::getenv(variable)) return std::string_view(size) != "1";
  }
  const char* tasks = std::getenv("SLURM_STEP_NUM_TASKS");
  return std::getenv("PMIX_RANK") != nullptr && (tasks == nullptr || std::string_view(tasks) != "1");
}

/// A function of mpi/plugin.cpp, which lies beside the program.
template <class Function>
Function* from_mpi_plugin(const char* name) {
  const auto file = std::filesystem::canonical("/proc/self/exe").replace_filename("legere-mpi.so");
  void* plugin = dlopen(file.c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* function = plugin != nullptr ? dlsym(plugin, name) : nullptr;
  if (function == nullptr) fail("this build has no MPI, so it cannot run as several ranks (", dlerror(), ")");
  return reinterpret_cast<Function*>(function);
}

inline void join_cluster() {
  if (!launched_as_several()) return;
  from_mpi_plugin<void(Ranks*)>("legere_join_ranks")(&ranks);
  require(ranks.count() > 1,
          "this was launched as several ranks, but its MPI sees only one; use the mpirun of the MPI that it "
          "was built with");
  if (ranks.index() > 0) std::cout.rdbuf(nullptr);
}

/// Only after success. A rank that ends without this makes the launcher end the others, which may be waiting
/// for it.
inline void leave_cluster() {
  if (ranks.count() == 1) return;
  ranks = {};
  from_mpi_plugin<void()>("legere_leave_ranks")();
}

}  // namespace legere::cli
