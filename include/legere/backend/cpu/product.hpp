// The matrix product that linear layers are made of, and what a library must offer to compute it.
#pragma once

#include <algorithm>
#include <string>

#include "legere/backend/cpu/lines.hpp"
#include "legere/backend/cpu/memory.hpp"
#include "legere/core/device.hpp"

namespace legere::cpu {

/// c = activation(op(a) op(b) + bias), or with `add`, c += op(a) op(b).
struct Product {
  Tensor a{};
  bool transpose_a = false;
  Tensor b{};
  bool transpose_b = false;
  const void* b_packing = nullptr;
  Tensor c{};
  bool add = false;
  Tensor bias{};  ///< Optional, [1, c.columns].
  Activation activation = Activation::none;
  Tensor before_activation{};  ///< Written if present.
  bool quantized = false;      ///< In int8, on a multiplier that has it.

  Index depth() const { return transpose_a ? a.rows : a.columns; }
  Lines left() const { return {a, transpose_a}; }
  Lines right() const { return {b, !transpose_b}; }

  void check_shapes() const {
    require_shape("product", a, transpose_a ? depth() : c.rows, transpose_a ? c.rows : depth());
    require_shape("product", b, transpose_b ? c.columns : depth(), transpose_b ? depth() : c.columns);
  }
};

/// Calls `body` on products over stretches of the sum, which add up to `whole`. That has neither a bias nor
/// an activation.
template <class Body>
void for_parts(const Product& whole, Index longest, const Body& body) {
  const Index step =
      std::min(longest, round_up(divide_up(whole.depth(), divide_up(whole.depth(), longest)), 256));
  Product part = whole;
  for (Index first = 0; first < whole.depth(); first += step, part.add = true) {
    const Index depth = std::min(step, whole.depth() - first);
    part.a = whole.left().part(first, depth).matrix;
    part.b = whole.right().part(first, depth).matrix;
    body(part);
  }
}

class Multiplier {
 public:
  Multiplier() = default;
  Multiplier(const Multiplier&) = delete;
  Multiplier& operator=(const Multiplier&) = delete;
  virtual ~Multiplier() = default;

  virtual std::string description() const = 0;
  /// Prepares a weight matrix to be the transposed `b` of many products.
  virtual Operand pack(const OwnedTensor& weight) const = 0;
  virtual Operand pack_unquantized(const OwnedTensor& weight) const { return pack(weight); }
  /// Whether products by packed weights run well within a parallel loop.
  virtual bool nests() const { return false; }
  virtual void multiply(const Product& product) const = 0;
};

}  // namespace legere::cpu
