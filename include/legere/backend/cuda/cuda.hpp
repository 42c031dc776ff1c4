// The CUDA backend as host code sees it: declarations only, so that nothing else needs nvcc.
// Link `legere::cuda`, or compile the single header once with nvcc and LEGERE_CUDA_IMPLEMENTATION.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "legere/core/device.hpp"

namespace legere {
namespace gpu {

inline constexpr int vector_size = 8;  ///< Elements for each thread and access: 16 bytes of bf16.
inline constexpr int widest_norm = 4096;
inline constexpr int largest_token_budget = 1 << 16;

struct Card {
  int index = 0;
  std::string name{};
  int capability = 0;  ///< 80 is Ampere and 90 is Hopper.
  Index memory = 0;    ///< In bytes.
  bool has_memory_pools = true;

  /// Why it cannot run in this precision, if so.
  std::optional<std::string> problem(Precision precision) const {
    if (capability < 80) return concat(name, " is older than Ampere");
    if (!has_memory_pools) return concat(name, " has no stream-ordered memory pools");
    if (precision == Precision::fp8 && capability < 90)
      return concat(name, " is older than Hopper, which fp8 needs");
    return std::nullopt;
  }
};

struct Survey {
  std::vector<Card> cards{};
  std::string why_none{};

  /// The first card that can run in this precision.
  const Card* find(Precision precision) const {
    for (const Card& card : cards) {
      if (!card.problem(precision)) return &card;
    }
    return nullptr;
  }

  /// Why none can, if so.
  std::optional<std::string> problem(Precision precision) const {
    if (find(precision) != nullptr) return std::nullopt;
    return "no usable GPU: " + (cards.empty() ? why_none : *cards.front().problem(precision));
  }
};

inline std::optional<std::string> head_size_problem(Index size, Precision precision) {
  if (precision == Precision::fp32 || size == 32 || size == 64 || size == 128) return std::nullopt;
  return concat("the GPU's attention takes heads of size 32, 64 or 128, not ", size, "; use fp32 or the CPU");
}

inline std::optional<std::string> width_problem(Index width) {
  if (width % vector_size == 0 && width <= widest_norm) return std::nullopt;
  return concat("the GPU's LayerNorm takes multiples of ", vector_size, " up to ", widest_norm,
                ", not a width of ", width, "; use the CPU");
}

/// Half of the memory goes to activations. ALBERT-xxlarge, the hungriest encoder, keeps 16 numbers of each
/// token for each of its 4096 columns and 12 layers. More than 32 full windows would gain no speed.
inline Index token_budget_for(Index memory, DType activation_type) {
  const Index windows = memory / 2 / (Index{512} * 16 * 4096 * 12 * size_of(activation_type));
  return 512 * std::clamp<Index>(windows, 1, 32);
}

/// The machine's GPUs. Without a driver it returns at once, with none.
Survey survey();

std::shared_ptr<const Device> open(Precision precision, std::optional<int> index, int token_budget);

}  // namespace gpu

/// Runs on an NVIDIA GPU, Ampere or later: in bf16 over fp32 master weights, unless told otherwise.
template <Precision P = Precision::automatic>
struct Cuda {
  static_assert(P != Int8 && P != Int8Training, "Only the CPU has int8: use Cpu<Int8>.");
  static_assert(P != Fp64, "The GPU runs in Bf16, Fp32 or Fp8.");

  std::optional<int> index{};  ///< Which GPU; the first that can run this precision unless given.
  int token_budget = 0;        ///< Tokens in one pass; 0 chooses from the GPU's memory.

  std::shared_ptr<const Device> open() const { return gpu::open(P, index, token_budget); }
};

}  // namespace legere
