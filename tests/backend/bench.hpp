// What the operation suite needs to put matrices on any device and to compare what comes back.
#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include "legere/backend/cpu/cpu.hpp"
#include "legere/core/random.hpp"

namespace legere::test {

using Matrix = xt::xtensor<double, 2>;

inline Matrix zeros(Index rows, Index columns) {
  return Matrix({static_cast<std::size_t>(rows), static_cast<std::size_t>(columns)}, 0.0);
}

inline Index rows_of(const Matrix& m) { return static_cast<Index>(m.shape(0)); }
inline Index columns_of(const Matrix& m) { return static_cast<Index>(m.shape(1)); }

/// Rounded to bf16, so that every precision starts from the same numbers.
inline Matrix random_matrix(Index rows, Index columns, RandomKey key, double deviation = 1) {
  Matrix m = zeros(rows, columns);
  for (std::size_t i = 0; i < m.size(); ++i) {
    m.data()[i] = Bfloat16::from(static_cast<float>(deviation * key[i].normal())).value();
  }
  return m;
}

inline double dot(const Matrix& a, const Matrix& b) {
  return std::inner_product(a.data(), a.data() + a.size(), b.data(), 0.0);
}

/// The largest difference, relative to the largest expected value. NaN if any is.
inline double relative_error(const Matrix& found, const Matrix& expected) {
  double difference = 0;
  double size = 1e-30;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (std::isnan(found.data()[i])) return NAN;
    difference = std::max(difference, std::abs(found.data()[i] - expected.data()[i]));
    size = std::max(size, std::abs(expected.data()[i]));
  }
  return difference / size;
}

/// Owns the tensors of one experiment on one device.
class Bench {
 public:
  explicit Bench(std::shared_ptr<const Device> device) : device_(std::move(device)) {}

  const Device& device() const { return *device_; }

  Tensor put(const Matrix& m, DType type) {
    const Tensor tensor = own(type, rows_of(m), columns_of(m));
    device_->upload(host_tensor(m.storage()).reshaped(tensor.rows, tensor.columns), tensor);
    return tensor;
  }
  Tensor activation(const Matrix& m) { return put(m, device_->info().activation_type); }
  Tensor master(const Matrix& m) { return put(m, device_->info().master_type); }

  /// Filled with NaN, so that an element which an operation forgets to write shows.
  Tensor output(Index rows, Index columns, bool precise = false) {
    Matrix poison = zeros(rows, columns);
    poison.fill(NAN);
    return precise ? master(poison) : activation(poison);
  }

  Tensor integers(const std::vector<std::int32_t>& values) {
    const Tensor tensor = own(DType::int32, 1, std::ssize(values));
    device_->upload(host_tensor(values), tensor);
    return tensor;
  }

  Segments segments(const std::vector<std::int32_t>& lengths) {
    std::vector<std::int32_t> offsets{0};
    for (const std::int32_t length : lengths) offsets.push_back(offsets.back() + length);
    return {integers(offsets), *std::ranges::max_element(lengths)};
  }

  Matrix get(Tensor tensor) const {
    Matrix m = zeros(tensor.rows, tensor.columns);
    device_->download(tensor, host_tensor(m.storage()).reshaped(tensor.rows, tensor.columns));
    return m;
  }

 private:
  Tensor own(DType type, Index rows, Index columns) {
    return owned_.emplace_back(device_->new_tensor(type, rows, columns)).view;
  }

  std::shared_ptr<const Device> device_;
  std::vector<OwnedTensor> owned_;
};

struct DeviceUnderTest {
  std::string name;
  std::function<std::shared_ptr<const Device>()> open;
  double tolerance;  ///< Of relative_error.
};

/// Three threads, so that work splits unevenly.
inline std::vector<DeviceUnderTest> cpu_devices() {
  const auto in_bf16 = [](auto kernel) { return cpu::open_in_bf16(3, std::move(kernel)); };
  std::vector<DeviceUnderTest> devices{
      {"fp64", [] { return Cpu<Fp64>{3}.open(); }, 1e-12},
      {"fp32", [] { return Cpu<Fp32>{3}.open(); }, 5e-6},
      {"fp32 on OpenBLAS alone", [] { return cpu::open_on<float>(3); }, 5e-6},
      {"bf16", [=] { return in_bf16(cpu::own_kernel(cpu::Elements::bf16)); }, 2e-2},
      {"bf16 widened", [=] { return in_bf16(std::make_unique<cpu::PanelKernel<cpu::WidenedBf16Sums>>()); },
       2e-2}};
#ifdef LEGERE_WITH_ONEDNN
  if (cpu::has_native_bf16()) {
    devices.push_back({"bf16 on oneDNN",
                       [=] { return in_bf16(std::make_unique<cpu::OnednnKernel>(cpu::Elements::bf16)); },
                       2e-2});
  }
#endif
  return devices;
}

}  // namespace legere::test
