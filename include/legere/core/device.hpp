// What a backend provides: memory and a few coarse operations. The model is written once over these.
// An operation covers a whole batch, so the virtual call costs nothing that can be measured.
//
// Activations have the device's `activation_type`. Parameters, their gradients, statistics and logits have
// its `master_type`. Parameter gradients always add; other outputs overwrite unless they say otherwise.
// Operations may be called from several threads at once.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "legere/core/dropout.hpp"
#include "legere/core/formulas.hpp"
#include "legere/core/tensor.hpp"

namespace legere {

/// `automatic` is bf16 where the hardware multiplies it natively, and otherwise fp32. `int8` trains in fp32,
/// and `int8_training` multiplies in int8 there too.
enum class Precision : std::uint8_t { automatic, fp32, bf16, fp64, fp8, int8, int8_training };

// Arguments of a backend, as in Cpu<Fp32>.
// NOLINTBEGIN(readability-identifier-naming): they stand among type names.
inline constexpr Precision Fp32 = Precision::fp32;
inline constexpr Precision Bf16 = Precision::bf16;
inline constexpr Precision Fp64 = Precision::fp64;
inline constexpr Precision Fp8 = Precision::fp8;
inline constexpr Precision Int8 = Precision::int8;
inline constexpr Precision Int8Training = Precision::int8_training;
// NOLINTEND(readability-identifier-naming)

struct DeviceInfo {
  std::string name{};
  DType activation_type = DType::fp32;
  DType master_type = DType::fp32;
  int threads = 1;
  Index token_budget = 0;  ///< Tokens in a batch that keep the device busy without wasting memory.
  std::string products{};  ///< The library and kernel behind matrix products.
  std::string row_kernels{};
  bool on_host = true;            ///< Its memory is the host's.
  bool quantized = false;         ///< Prediction multiplies in int8, and holds its tables in bf16.
  bool trains_quantized = false;  ///< Training multiplies by the encoder's weights in int8 too.
  int lanes = 1;                  ///< The passes over packed weights that `side_by_side` runs at once.

  std::string precision() const {
    return trains_quantized ? "int8-training" : quantized ? "int8" : std::string(name_of(activation_type));
  }
};

/// A weight matrix [outputs, inputs] in the form that the device multiplies by.
struct Operand {
  Tensor matrix{};
  Buffer storage{};
  std::shared_ptr<const void> packing{};  ///< The device's own description of the layout, if not row-major.
  bool quantized = false;                 ///< Its products, and those of its gradients, are in int8.
};

/// Sequence i occupies the packed rows from offsets[i] up to offsets[i + 1].
struct Segments {
  Tensor offsets{};  ///< int32 [1, sequences + 1]
  Index longest = 0;

  Index count() const { return offsets.columns - 1; }
};

/// Row r stands for row indices[r] of the table.
struct Lookup {
  Tensor table{};
  Tensor indices{};  ///< int32 [1, rows]
};

/// y = activation(x Wᵀ + bias)
struct LinearArguments {
  Tensor x{};
  const Operand* weight = nullptr;
  Tensor bias{};
  Activation activation = Activation::none;
  Tensor before_activation{};  ///< Written if present; the backward pass of an activation needs it.
  Tensor y{};                  ///< Of the activation type or the master type.
};

struct LinearGradients {
  Tensor y{};  ///< The input; it is overwritten if there is an activation.
  Tensor x{};
  bool add_to_x = false;
  Tensor weight{};
  Tensor bias{};
};

/// y = gain (s - mean(s)) / sqrt(variance(s) + ε) + shift,   s = dropout(x) + residual
struct NormArguments {
  Tensor x{};         ///< Replaced by s if `statistics` is present.
  Tensor residual{};  ///< Optional.
  DropoutMask dropout{};
  Tensor gain{};
  Tensor shift{};
  double epsilon = 0;
  Tensor statistics{};  ///< [rows, 2]: mean and 1 / deviation. Written if present, for the backward pass.
  Tensor y{};
};

struct NormGradients {
  Tensor y{};  ///< The input; replaced by the gradient of s, which is also the residual's.
  Tensor x{};  ///< Optional.
  Tensor gain{};
  Tensor shift{};
};

/// y = dropout(softmax(q kᵀ / sqrt(head size))) v, for each head of each sequence.
struct AttentionArguments {
  Index heads = 1;
  Segments queries{};
  Segments keys{};
  Tensor q{};
  Tensor k{};
  Tensor v{};
  DropoutMask dropout{};
  Tensor log_sums{};  ///< [heads, query rows] of softmax denominators. Written if present, for the backward
                      ///< pass.
  Tensor y{};
  bool quantized = false;  ///< q, k and v come from products in int8, so 16-bit integers serve for these.
};

struct AttentionGradients {
  Tensor y{};  ///< The input.
  Tensor q{};
  Tensor k{};
  Tensor v{};
};

/// Stretches of the flat buffers, each [1, size].
struct AdamArguments {
  AdamCoefficients coefficients{};
  double gradient_scale = 1;  ///< Clipping.
  Tensor gradients{};         ///< Left at zero, ready for the next step.
  Tensor first_moments{};
  Tensor second_moments{};
  Tensor values{};
  Tensor rounded{};  ///< Optional: receives the new values in the activation type.
  Tensor anchors{};  ///< Optional: without them nothing pulls.
};

class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;

  /// The bytes that could still be allocated.
  virtual Index free_memory() const = 0;
  virtual Buffer allocate(Index bytes) const = 0;
  virtual void zero(Tensor tensor) const = 0;
  /// These three convert between floating-point types.
  virtual void upload(Tensor host, Tensor to) const = 0;
  virtual void download(Tensor from, Tensor host) const = 0;
  virtual void copy(Tensor from, Tensor to) const = 0;

  /// Prepares fixed weights for many forward passes. The result serves no backward pass.
  virtual Operand pack(const OwnedTensor& weight) const = 0;
  /// The same, but never in int8.
  virtual Operand pack_unquantized(const OwnedTensor& weight) const { return pack(weight); }

  /// y = the sum of the rows looked up. The tables have the activation type or the master type, or on a
  /// quantized device bf16.
  virtual void gather(std::span<const Lookup> lookups, Tensor y) const = 0;
  /// Adds each row of `rows` to its row of the table, in a fixed order.
  virtual void scatter_add(Tensor rows, const Lookup& into) const = 0;

  /// Row i of y is the mean of segment i of x.
  virtual void mean_rows(Tensor x, const Segments& segments, Tensor y) const = 0;
  virtual void mean_rows_backward(Tensor d_y, const Segments& segments, Tensor d_x) const = 0;

  /// Its own backward pass. `y` may be `x`.
  virtual void dropout(Tensor x, const DropoutMask& mask, Tensor y) const = 0;

  virtual void linear(const LinearArguments& arguments) const = 0;
  virtual void linear_backward(const LinearArguments& arguments, const LinearGradients& d) const = 0;

  virtual void norm(const NormArguments& arguments) const = 0;
  virtual void norm_backward(const NormArguments& arguments, const NormGradients& d) const = 0;

  virtual void attention(const AttentionArguments& arguments) const = 0;
  virtual void attention_backward(const AttentionArguments& arguments, const AttentionGradients& d) const = 0;

  virtual double sum_of_squares(Tensor flat) const = 0;
  virtual void adam(const AdamArguments& arguments) const = 0;

  /// Calls `load` on 0 to count - 1, from several threads if that fills the device's memory sooner.
  virtual void for_each_load(std::size_t count, const std::function<void(std::size_t)>& load) const {
    for (std::size_t i = 0; i < count; ++i) load(i);
  }

  /// Calls `pass(i, lane)` on 0 to count - 1. Calls in different lanes may run at the same time.
  virtual void side_by_side(std::size_t count, const std::function<void(std::size_t, int)>& pass) const {
    for (std::size_t i = 0; i < count; ++i) pass(i, 0);
  }

  std::vector<double> downloaded(Tensor tensor) const {
    std::vector<double> values(tensor.size());
    download(tensor, host_tensor(values).reshaped(tensor.rows, tensor.columns));
    return values;
  }

  OwnedTensor new_tensor(DType type, Index rows, Index columns) const {
    Buffer storage = allocate(rows * columns * size_of(type));
    return {{storage.get(), type, rows, columns, columns}, std::move(storage)};
  }
};

/// The backend axis: settings from which a device is opened.
template <class T>
concept Backend = requires(const T& backend) {
  { backend.open() } -> std::convertible_to<std::shared_ptr<const Device>>;
};

}  // namespace legere
