// Summing gradients from GPU to GPU with NCCL, in a build that defines LEGERE_WITH_NCCL.
#pragma once

#ifdef LEGERE_WITH_NCCL
#include <cuda_runtime.h>
#include <nccl.h>

#include <cstring>
#include <memory>
#include <string>
#include <utility>

#include "legere/core/ranks.hpp"

namespace legere {

class NcclSum {
 public:
  /// False, on every rank, if two of them share a GPU, which NCCL does not allow.
  bool sum(const Transport& transport, const Device& device, Tensor flat) {
    // A download waits for the device's stream, and makes its GPU this thread's current one.
    float first = 0;
    device.download(flat.column_range(0, 1), host_tensor(std::span(&first, 1)));
    if (!std::exchange(tried_, true)) connect(transport);
    if (!communicator_) return false;
    check(
        ncclAllReduce(flat.data, flat.data, flat.size(), ncclFloat32, ncclSum, communicator_.get(), nullptr));
    const cudaError_t status = cudaStreamSynchronize(nullptr);
    require(status == cudaSuccess, "CUDA: cannot sum the gradients: ", cudaGetErrorString(status));
    return true;
  }

 private:
  static void check(ncclResult_t result) {
    require(result == ncclSuccess, "NCCL: ", ncclGetErrorString(result));
  }

  void connect(const Transport& transport) {
    ncclUniqueId id{};
    if (transport.index == 0) check(ncclGetUniqueId(&id));
    std::memcpy(id.internal, transport.gather(std::string(id.internal, sizeof id.internal)).front().data(),
                sizeof id.internal);
    ncclComm_t communicator = nullptr;
    const ncclResult_t result = ncclCommInitRank(&communicator, transport.count, id, transport.index);
    if (result == ncclInvalidUsage) return;
    check(result);
    communicator_.reset(communicator);
  }

  bool tried_ = false;
  // Abort, unlike destroy, does not wait for ranks that may be gone.
  std::unique_ptr<ncclComm, decltype(&ncclCommAbort)> communicator_{nullptr, ncclCommAbort};
};

}  // namespace legere
#endif
