// The part of the CUDA backend that is written in Thrust, run here on Thrust's OpenMP system.
#include "comparisons.hpp"

#ifdef LEGERE_WITH_CUDA
#include <thrust/system/omp/execution_policy.h>

#include <cstring>

#include "legere/backend/cuda/thrust_device.cuh"

namespace legere::test {
namespace {

struct OpenMpQueue {
  static auto policy() { return thrust::omp::par; }
  /// Filled with NaN, so that reading what nothing wrote cannot pass.
  static Buffer allocate(Index bytes) {
    Buffer memory = cpu::allocate(bytes);
    std::memset(memory.get(), 0xff, bytes);
    return memory;
  }
  static void copy_bytes(void* to, const void* from, Index count) { std::memcpy(to, from, count); }
  static void zero_bytes(void* to, Index count) { std::memset(to, 0, count); }
};

/// The CPU backend stands in for the products and LayerNorm, which only a GPU can run.
class OpenMpDevice final : public gpu::ThrustDevice<OpenMpQueue> {
 public:
  explicit OpenMpDevice(std::shared_ptr<const Device> rest) : ThrustDevice({}), rest_(std::move(rest)) {}

  const DeviceInfo& info() const override { return rest_->info(); }
  Index free_memory() const override { return rest_->free_memory(); }
  void upload(Tensor host, Tensor to) const override { copy(host, to); }
  void download(Tensor from, Tensor host) const override { copy(from, host); }
  Operand pack(const OwnedTensor& weight) const override { return rest_->pack(weight); }
  void linear(const LinearArguments& a) const override { rest_->linear(a); }
  void linear_backward(const LinearArguments& a, const LinearGradients& d) const override {
    rest_->linear_backward(a, d);
  }
  void norm(const NormArguments& a) const override { rest_->norm(a); }
  void norm_backward(const NormArguments& a, const NormGradients& d) const override {
    rest_->norm_backward(a, d);
  }

 private:
  std::shared_ptr<const Device> rest_;
};

template <Precision P>
std::shared_ptr<const Device> open_on_openmp() {
  return std::make_shared<OpenMpDevice>(Cpu<P>{}.open());
}

}  // namespace

TEST_CASE("the Thrust operations pass the operation suite on OpenMP") {
  for (const DeviceUnderTest& device : {DeviceUnderTest{"Thrust, fp32", open_on_openmp<Fp32>, 5e-6},
                                        DeviceUnderTest{"Thrust, bf16", open_on_openmp<Bf16>, 2e-2}}) {
    for (const OperationCase& operation : operation_cases()) check_operation(device, operation);
    check_update(device);
    check_outliers(device);
    check_long_runs(device);
  }
}

TEST_CASE("a model on the Thrust operations follows the CPU") {
  check_follows_cpu<Discriminator>(tiny("electra"), {open_on_openmp<Fp32>}, 1e-4, 2);
  check_follows_cpu<Discriminator, SharedPassage>(tiny("electra"), {open_on_openmp<Fp32>}, 1e-4, 2);
}

TEST_CASE("an index outside its table gives NaN, which stays NaN in bf16") {
  Bench bench(open_on_openmp<Bf16>());
  const Tensor y = bench.activation(zeros(2, 3));
  bench.device().gather(std::array{Lookup{bench.master(zeros(4, 3)), bench.integers({3, 4})}}, y);
  CHECK(bench.get(y)(0, 0) == 0);
  CHECK(std::isnan(bench.get(y)(1, 0)));
}

}  // namespace legere::test
#else
TEST_CASE("the Thrust operations pass the operation suite on OpenMP") {
  SKIP("this build has no CUDA Toolkit");
}
#endif
