// Whether the program can use a GPU, in a build with the CUDA backend or without.
#pragma once

#include <optional>
#include <string>

#include "cluster.hpp"
#include "legere/legere.hpp"

namespace legere::cli {

inline gpu::Survey survey_gpus() {
#ifdef LEGERE_WITH_CUDA
  return gpu::survey();
#else
  return {.why_none = "this build of legere has no CUDA backend"};
#endif
}

/// Why no GPU here can run a model of this shape, if so.
inline std::optional<std::string> gpu_problem(Precision precision, const std::optional<Shape>& shape) {
  if (auto problem = survey_gpus().problem(precision)) return problem;
  if (!shape) return std::nullopt;
  if (auto problem = gpu::head_size_problem(shape->hidden / shape->heads, precision)) return problem;
  if (auto problem = gpu::width_problem(shape->hidden)) return problem;
  return gpu::width_problem(shape->embedding);
}

/// Only where gpu_problem has found none.
inline AnyBackend gpu_backend([[maybe_unused]] Precision precision, [[maybe_unused]] int token_budget) {
#ifdef LEGERE_WITH_CUDA
  std::optional<int> index;
  if (ranks.count_on_machine() > 1) {
    // A scheduler may show each rank only its own GPU.
    const std::size_t cards = survey_gpus().cards.size();
    index = ranks.index_on_machine() % static_cast<int>(cards);
  }
  return {[=] { return gpu::open(precision, index, token_budget); }};
#else
  return {};
#endif
}

}  // namespace legere::cli
