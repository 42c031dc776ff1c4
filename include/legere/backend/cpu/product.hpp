// The matrix product that linear layers are made of, and what a library must offer to compute it.
#pragma once

#include <string>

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
  bool quantized = false;  ///< In int8, on a multiplier that has it.

  Index depth() const { return transpose_a ? a.rows : a.columns; }

  void check_shapes() const {
    require_shape("product", a, transpose_a ? depth() : c.rows, transpose_a ? c.rows : depth());
    require_shape("product", b, transpose_b ? c.columns : depth(), transpose_b ? depth() : c.columns);
  }
};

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

/// `matrix` itself if it already has that type.
inline OwnedTensor converted(const OwnedTensor& matrix, DType type) {
  if (matrix.view.type == type) return matrix;
  Buffer storage = allocate(matrix.view.size() * size_of(type));
  const Tensor view{storage.get(), type, matrix.view.rows, matrix.view.columns, matrix.view.columns};
  copy(matrix.view, view);
  return {view, std::move(storage)};
}

}  // namespace legere::cpu
