// The CPU backend: its policy, and the device that maps each operation to its kernel.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <type_traits>
#include <utility>

#include "legere/backend/cpu/attention_backward.hpp"
#include "legere/backend/cpu/bf16_multiplier.hpp"
#include "legere/backend/cpu/blas_multiplier.hpp"
#include "legere/backend/cpu/free_memory.hpp"
#include "legere/backend/cpu/int8_multiplier.hpp"
#include "legere/backend/cpu/kernel_choice.hpp"
#include "legere/backend/cpu/norm.hpp"
#include "legere/backend/cpu/pair_factor.hpp"
#include "legere/backend/cpu/rows.hpp"
#include "legere/backend/cpu/update.hpp"
#include "legere/backend/cpu/usable_threads.hpp"
#include "legere/core/device.hpp"

namespace legere {
namespace cpu {

/// T is the type of the activations. Usual is the arithmetic of attention and activations, and Rough is that
/// around products in int8, on a device that has them.
template <class T, class Usual = PlainFactor<T>, class Rough = Usual>
class CpuDevice final : public Device {
 public:
  CpuDevice(int threads, std::unique_ptr<const Multiplier> multiplier, bool trains_quantized = false)
      : threads_(threads),
        multiplier_(std::move(multiplier)),
        info_{.name = "cpu",
              .activation_type = dtype_of<T>,
              .master_type = dtype_of<RealOf<T>>,
              .threads = threads,
              .token_budget = std::clamp<Index>(Index{512} * threads, trains_quantized ? 4096 : 2048,
                                                quantized ? 4096 : 8192),
              .products = multiplier_->description(),
              .row_kernels = concat("xsimd, ", xsimd::default_arch::name(), ", ", lanes<T>, " lanes"),
              .quantized = quantized,
              .trains_quantized = trains_quantized,
              .lanes = multiplier_->nests() && threads <= most_lanes ? threads : 1} {}

  const DeviceInfo& info() const override { return info_; }

  Index free_memory() const override { return cpu::free_memory(); }
  Buffer allocate(Index bytes) const override { return cpu::allocate(bytes); }
  void zero(Tensor tensor) const override { cpu::zero(tensor); }
  void upload(Tensor host, Tensor to) const override { cpu::copy(host, to); }
  void download(Tensor from, Tensor host) const override { cpu::copy(from, host); }
  void copy(Tensor from, Tensor to) const override { cpu::copy(from, to); }
  Operand pack(const OwnedTensor& weight) const override { return multiplier_->pack(weight); }
  Operand pack_unquantized(const OwnedTensor& weight) const override {
    return multiplier_->pack_unquantized(weight);
  }

  void gather(std::span<const Lookup> lookups, Tensor y) const override {
    cpu::gather<T>(threads_, lookups, y);
  }
  void scatter_add(Tensor rows, const Lookup& into) const override {
    cpu::scatter_add<T>(threads_, rows, into);
  }
  void mean_rows(Tensor x, const Segments& segments, Tensor y) const override {
    cpu::mean_rows<T>(threads_, x, segments, y);
  }
  void mean_rows_backward(Tensor d_y, const Segments& segments, Tensor d_x) const override {
    cpu::mean_rows_backward<T>(threads_, d_y, segments, d_x);
  }
  void dropout(Tensor x, const DropoutMask& mask, Tensor y) const override {
    cpu::dropout<T>(threads_, x, mask, y);
  }

  void linear(const LinearArguments& a) const override {
    multiplier_->multiply({.a = a.x,
                           .b = a.weight->matrix,
                           .transpose_b = true,
                           .b_packing = a.weight->packing.get(),
                           .c = a.y,
                           .bias = a.bias,
                           .activation = a.activation,
                           .before_activation = a.before_activation,
                           .quantized = a.weight->quantized});
  }

  void linear_backward(const LinearArguments& a, const LinearGradients& d) const override {
    with_arithmetic(a.weight->quantized, [&]<class Factor>(std::type_identity<Factor>) {
      add_column_sums<T>(threads_, d.y, d.bias, [&](Index row) {
        if (a.activation == Activation::none) return;
        activate_rows_backward<T, typename Factor::Functions>(
            a.activation, a.before_activation.row_range(row, 1), d.y.row_range(row, 1));
      });
    });
    multiplier_->multiply({.a = d.y,
                           .transpose_a = true,
                           .b = a.x,
                           .c = d.weight,
                           .add = true,
                           .quantized = a.weight->quantized});
    multiplier_->multiply(
        {.a = d.y, .b = a.weight->matrix, .c = d.x, .add = d.add_to_x, .quantized = a.weight->quantized});
  }

  void norm(const NormArguments& a) const override { cpu::norm<T>(threads_, a); }
  void norm_backward(const NormArguments& a, const NormGradients& d) const override {
    cpu::norm_backward<T>(threads_, a, d);
  }

  void attention(const AttentionArguments& a) const override {
    with_arithmetic(a.quantized, [&]<class Factor>(std::type_identity<Factor>) {
      run_workers(threads_, attention_tasks(a), [&] { return AttentionForward<T, Factor>(a); });
    });
  }
  void attention_backward(const AttentionArguments& a, const AttentionGradients& d) const override {
    with_arithmetic(a.quantized, [&]<class Factor>(std::type_identity<Factor>) {
      run_workers(threads_, attention_tasks(a), [&] { return AttentionBackward<T, Factor>(a, d); });
    });
  }

  double sum_of_squares(Tensor flat) const override { return cpu::sum_of_squares<RealOf<T>>(threads_, flat); }
  void adam(const AdamArguments& a) const override { cpu::adam<T>(threads_, a); }

  void for_each_load(std::size_t count, const std::function<void(std::size_t)>& load) const override {
    constexpr int most_threads = 4;  // Each holds a matrix in fp32 while it packs it.
    for_chunks(std::min(threads_, most_threads), static_cast<Index>(count), 1,
               [&](Index i, Index) { load(i); });
  }

  void side_by_side(std::size_t count, const std::function<void(std::size_t, int)>& pass) const override {
    std::atomic<int> lanes = 0;
    run_workers(info_.lanes, static_cast<Index>(count),
                [&] { return [&, lane = lanes++](Index i) { pass(i, lane); }; });
  }

 private:
  static constexpr int most_lanes = 8;  ///< Each holds the activations of a sequence.
  static constexpr bool quantized = !std::is_same_v<Rough, Usual>;

  template <class Body>
  static void with_arithmetic(bool rough, const Body& body) {
    if (rough) return body(std::type_identity<Rough>{});
    body(std::type_identity<Usual>{});
  }

  int threads_;
  std::unique_ptr<const Multiplier> multiplier_;
  DeviceInfo info_;
};

template <class T, class Products = BlasMultiplier<T>>
std::shared_ptr<const Device> open_on(int threads) {
  return std::make_shared<CpuDevice<T>>(threads, std::make_unique<Products>(threads));
}

inline std::shared_ptr<const Device> open_in_bf16(int threads, std::unique_ptr<const StripKernel> kernel) {
  return std::make_shared<CpuDevice<Bfloat16, Bf16Factor>>(
      threads, std::make_unique<Bf16Multiplier>(threads, std::move(kernel)));
}

inline std::shared_ptr<const Device> open_in_int8(int threads, std::unique_ptr<const StripKernel> kernel,
                                                  bool in_training) {
  return std::make_shared<CpuDevice<float, PlainFactor<float>, ShortFactor>>(
      threads, std::make_unique<Int8Multiplier>(threads, std::move(kernel)), in_training);
}

}  // namespace cpu

/// Runs on the processor, in the precision given or else in bf16 where it is native and otherwise in fp32.
/// Int8 is for prediction: such a pipeline trains in fp32. Int8Training also trains in int8.
template <Precision P = Precision::automatic>
struct Cpu {
  static_assert(P != Fp8, "Only the GPU has fp8: use Cuda<Fp8>.");

  int threads = 0;  ///< 0 is OMP_NUM_THREADS, or else the cores that affinity and CPU quota allow.

  std::shared_ptr<const Device> open() const;
};

template <Precision P>
std::shared_ptr<const Device> Cpu<P>::open() const {
  constexpr int most_threads = 1024;
  require(threads >= 0 && threads <= most_threads, "threads must be from 0 to ", most_threads, ", not ",
          threads);
  const int count = threads > 0 ? threads : cpu::usable_threads();
  if constexpr (P == Precision::automatic) {
    if (cpu::has_native_bf16()) return Cpu<Bf16>{count}.open();
  }
  if constexpr (P == Precision::bf16) {
    return cpu::open_in_bf16(count, cpu::fastest_kernel(cpu::Elements::bf16));
  } else if constexpr (P == Precision::fp64) {
    return cpu::open_on<double>(count);
  } else if constexpr (P == Int8 || P == Int8Training) {
    return cpu::open_in_int8(count, cpu::fastest_kernel(cpu::Elements::int8), P == Int8Training);
  } else {
    return cpu::PanelMultiplier::suits_processor() ? cpu::open_on<float, cpu::PanelMultiplier>(count)
                                                   : cpu::open_on<float>(count);
  }
}

#ifdef LEGERE_PRECOMPILED
extern template struct Cpu<Precision::automatic>;
extern template struct Cpu<Fp32>;
extern template struct Cpu<Bf16>;
extern template struct Cpu<Fp64>;
extern template struct Cpu<Int8>;
extern template struct Cpu<Int8Training>;
#endif

}  // namespace legere
