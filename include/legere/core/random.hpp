// Counter-based random numbers: each is a pure function of its key, so results do not depend on the
// standard library, the thread count or the order of the calls.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <numeric>
#include <utility>
#include <vector>

namespace legere {

/// A bijection in which every input bit affects every output bit (MurmurHash3's constants).
constexpr std::uint32_t mix32(std::uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bU;
  x = (x ^ x >> 13) * 0xc2b2ae35U;
  return x ^ x >> 16;
}

/// A point in a tree of random streams. `key[i]` is its i-th child.
struct RandomKey {
  std::uint64_t bits = 0;

  constexpr RandomKey operator[](std::uint64_t child) const {
    return {mix(mix(bits) + (child + 1) * 0x9e3779b97f4a7c15ULL)};
  }

  /// Uniform in (0, 1).
  constexpr double uniform() const { return (static_cast<double>(bits >> 12) + 0.5) * 0x1p-52; }

  /// Standard normal, by the Box-Muller transform.
  double normal() const {
    return std::sqrt(-2 * std::log((*this)[0].uniform())) *
           std::cos(2 * std::numbers::pi * (*this)[1].uniform());
  }

 private:
  /// SplitMix64's finaliser.
  static constexpr std::uint64_t mix(std::uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ x >> 27) * 0x94d049bb133111ebULL;
    return x ^ x >> 31;
  }
};

/// 0 to count - 1 in a random order. std::shuffle differs between standard libraries.
inline std::vector<std::size_t> permutation(std::size_t count, RandomKey key) {
  std::vector<std::size_t> order(count);
  std::iota(order.begin(), order.end(), 0);  // NOLINT(modernize-use-ranges): nvcc reads this as C++20.
  for (std::size_t i = count; i > 1; --i) std::swap(order[i - 1], order[key[i].bits % i]);
  return order;
}

}  // namespace legere
