// The CUDA backend's definitions: the device that maps each operation to its kernel, and how one is opened.
// Exactly one translation unit of a program includes this.
#pragma once

#if !defined(__CUDACC_EXTENDED_LAMBDA__) || !defined(__CUDACC_RELAXED_CONSTEXPR__)
#error "Compile this with nvcc -std=c++20 --extended-lambda --expt-relaxed-constexpr"
#endif

#include <algorithm>
#include <memory>

#include "legere/backend/cuda/attention.cuh"
#include "legere/backend/cuda/cuda.hpp"
#include "legere/backend/cuda/linear.cuh"
#include "legere/backend/cuda/norm.cuh"
#include "legere/backend/cuda/thrust_device.cuh"

namespace legere::gpu {

class CudaDevice final : public ThrustDevice<Stream> {
 public:
  CudaDevice(const Card& card, DType type, bool fp8, Index token_budget)
      : ThrustDevice(Stream(card.index, token_budget)),
        linear_(queue(), fp8),
        info_{.name = concat("cuda:", card.index, " (", card.name, ")"),
              .activation_type = type,
              .token_budget = token_budget,
              .products = linear_.description(),
              .row_kernels = type == DType::bf16 ? "CUDA, fused attention" : "CUDA, plain attention",
              .on_host = false} {}

  const DeviceInfo& info() const override { return info_; }

  Index free_memory() const override { return queue().free_memory(); }

  // Numbers cross in the host's type, and the GPU converts them.
  void upload(Tensor host, Tensor to) const override {
    check_transfer(host, to);
    const bool direct = host.type == to.type && is_dense(to);
    const OwnedTensor landing = direct ? OwnedTensor{to} : new_tensor(host.type, host.rows, host.columns);
    queue().upload_bytes(landing.view.data, host.data, bytes_of(host));
    if (!direct) copy(landing.view, to);
  }
  void download(Tensor from, Tensor host) const override {
    check_transfer(host, from);
    queue().download_bytes(host.data, dense_as(queue(), host.type, {from}).view.data, bytes_of(host));
  }

  Operand pack(const OwnedTensor& weight) const override {
    return linear_.pack(weight, info_.activation_type);
  }
  void linear(const LinearArguments& a) const override { linear_.forward(a); }
  void linear_backward(const LinearArguments& a, const LinearGradients& d) const override {
    linear_.backward(a, d);
  }

  void norm(const NormArguments& a) const override { gpu::norm(queue(), a); }
  void norm_backward(const NormArguments& a, const NormGradients& d) const override {
    gpu::norm_backward(queue(), a, d);
  }

  void attention(const AttentionArguments& a) const override {
    if (info_.activation_type == DType::fp32) return ThrustDevice::attention(a);
    fused::attention(queue(), a);
  }
  void attention_backward(const AttentionArguments& a, const AttentionGradients& d) const override {
    if (info_.activation_type == DType::fp32) return ThrustDevice::attention_backward(a, d);
    fused::attention_backward(queue(), a, d);
  }

 private:
  static void check_transfer(const Tensor& host, const Tensor& device) {
    require_shape("copy", device, host.rows, host.columns);
    require(is_dense(host), "copy: the host's rows must have no gaps between them");
  }

  Linear linear_;
  DeviceInfo info_;
};

Survey survey() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || count == 0) {
    static_cast<void>(cudaGetLastError());
    if (status != cudaErrorInsufficientDriver)
      return {.why_none = cudaGetErrorString(status == cudaSuccess ? cudaErrorNoDevice : status)};
    return {.why_none = concat("there is no NVIDIA driver for CUDA ", CUDART_VERSION / 1000)};
  }
  Survey found;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "read a GPU's properties");
    found.cards.push_back({.index = index,
                           .name = properties.name,
                           .capability = 10 * properties.major + properties.minor,
                           .memory = static_cast<Index>(properties.totalGlobalMem),
                           .has_memory_pools = properties.memoryPoolsSupported != 0});
  }
  return found;
}

std::shared_ptr<const Device> open(Precision precision, std::optional<int> index, int token_budget) {
  require(token_budget >= 0 && token_budget <= largest_token_budget, "the token budget must be from 0 to ",
          largest_token_budget, ", not ", token_budget);
  const Survey found = survey();
  if (const auto problem = found.problem(precision)) fail(*problem);
  const int chosen = index.value_or(found.find(precision)->index);
  require(chosen >= 0 && chosen < std::ssize(found.cards), "there is no GPU ", chosen, " among the ",
          found.cards.size(), ", counted from 0");
  const Card& card = found.cards[chosen];
  if (const auto problem = card.problem(precision)) fail("GPU ", chosen, ": ", *problem);
  const DType type = precision == Fp32 ? DType::fp32 : DType::bf16;
  return std::make_shared<CudaDevice>(card, type, precision == Fp8,
                                      token_budget > 0 ? token_budget : token_budget_for(card.memory, type));
}

}  // namespace legere::gpu
