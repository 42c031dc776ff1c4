// One stream on one GPU, with its memory. All work of a device goes through it in order, so memory that is
// released is at once free for later work, and nothing waits but a download.
#pragma once

#include <cuda_runtime.h>
#include <thrust/system/cuda/execution_policy.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <mutex>
#include <type_traits>

#include "legere/core/tensor.hpp"

namespace legere::gpu {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // Or the next launch would report it again.
  fail("CUDA: cannot ", action, ": ", cudaGetErrorString(status));
}

/// Owns a C handle. A destructor cannot report a failure; one that matters fails the next call too.
template <auto Destroy>
struct Destroyer {
  void operator()(auto* handle) const { Destroy(handle); }
};
template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

/// Copies share the stream. Every member may be called from any thread.
class Stream {
 public:
  /// `token_budget` is for the advice when memory runs out.
  Stream(int index, Index token_budget) : state_(std::make_shared<State>()) {
    state_->index = index;
    state_->token_budget = token_budget;
    check(cudaSetDevice(index), "open the GPU");
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
    state_->stream.reset(stream);

    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = index;
    cudaMemPool_t pool = nullptr;
    check(cudaMemPoolCreate(&pool, &properties), "create a memory pool");
    state_->pool.reset(pool);
    // The pool keeps all that it has had, so a steady step, or a new arena, never reaches the driver.
    std::uint64_t keep = std::numeric_limits<std::uint64_t>::max();
    check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep), "set up the memory pool");

    for (Slot& slot : state_->slots) {
      void* memory = nullptr;
      check(cudaMallocHost(&memory, slot_bytes), "pin host memory");
      slot.memory.reset(memory);
      cudaEvent_t event = nullptr;
      check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
      slot.sent.reset(event);
    }
  }

  /// Also makes its GPU the calling thread's current one, as a launch needs.
  cudaStream_t get() const {
    check(cudaSetDevice(state_->index), "select the GPU");
    return state_->stream.get();
  }

  /// What the driver has left, and what the pool keeps without using it.
  Index free_memory() const {
    check(cudaStreamSynchronize(get()), "finish the GPU's work");
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "read the free memory");
    const auto in_pool = [&](cudaMemPoolAttr attribute) {
      std::uint64_t bytes = 0;
      check(cudaMemPoolGetAttribute(state_->pool.get(), attribute, &bytes), "read the free memory");
      return bytes;
    };
    return static_cast<Index>(free + in_pool(cudaMemPoolAttrReservedMemCurrent) -
                              in_pool(cudaMemPoolAttrUsedMemCurrent));
  }

  Buffer allocate(Index bytes) const {
    return {take(bytes), [self = *this](void* memory) { self.release(memory); }};
  }

  void zero_bytes(void* to, Index count) const {
    check(cudaMemsetAsync(to, 0, count, get()), "clear memory");
  }
  void copy_bytes(void* to, const void* from, Index count) const {
    check(cudaMemcpyAsync(to, from, count, cudaMemcpyDeviceToDevice, get()), "copy memory");
  }

  /// Goes through pinned slots in turn, because a copy from ordinary memory may wait for the whole stream.
  void upload_bytes(void* to, const void* host, Index count) const {
    const std::scoped_lock lock(state_->uploading);
    const cudaStream_t stream = get();
    for (Index first = 0; first < count; first += slot_bytes) {
      const Index size = std::min(count - first, Index{slot_bytes});
      const Slot& slot = state_->slots[state_->uploads++ % state_->slots.size()];
      check(cudaEventSynchronize(slot.sent.get()), "finish the GPU's work");
      std::memcpy(slot.memory.get(), static_cast<const char*>(host) + first, size);
      check(cudaMemcpyAsync(static_cast<char*>(to) + first, slot.memory.get(), size, cudaMemcpyHostToDevice,
                            stream),
            "copy to the GPU");
      check(cudaEventRecord(slot.sent.get(), stream), "record an event");
    }
  }

  void download_bytes(void* host, const void* from, Index count) const {
    check(cudaMemcpyAsync(host, from, count, cudaMemcpyDeviceToHost, get()), "copy from the GPU");
    check(cudaStreamSynchronize(get()), "finish the GPU's work");
  }

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, int shared_bytes,
              const Arguments&... arguments) const {
    const cudaStream_t stream = get();
    if (shared_bytes > 0) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
            "reserve shared memory");
    }
    kernel<<<grid, block, shared_bytes, stream>>>(arguments...);
    check(cudaGetLastError(), "launch a kernel");
  }

  /// Gives Thrust its temporary storage from the pool.
  struct Allocator {
    using value_type = char;
    const Stream* stream;

    char* allocate(std::size_t bytes) const { return static_cast<char*>(stream->take(bytes)); }
    void deallocate(char* memory, std::size_t /*bytes*/) const { stream->release(memory); }
  };

  auto policy() const { return thrust::cuda::par_nosync(Allocator{this}).on(get()); }

 private:
  static constexpr Index slot_bytes = Index{1} << 20;

  struct Slot {
    Owned<void*, cudaFreeHost> memory;
    Owned<cudaEvent_t, cudaEventDestroy> sent;
  };

  struct State {
    int index = 0;
    Index token_budget = 0;
    Owned<cudaStream_t, cudaStreamDestroy> stream;
    Owned<cudaMemPool_t, cudaMemPoolDestroy> pool;
    std::mutex uploading;
    std::array<Slot, 4> slots;
    std::size_t uploads = 0;

    ~State() {
      if (stream) cudaStreamSynchronize(stream.get());  // It may still be reading the slots.
    }
  };

  void* take(Index bytes) const {
    void* memory = nullptr;
    // cuBLASLt's heuristics assume that matrices start at multiples of 256 bytes.
    const cudaError_t status =
        cudaMallocFromPoolAsync(&memory, round_up(std::max<Index>(bytes, 1), 256), state_->pool.get(), get());
    if (status == cudaErrorMemoryAllocation) {
      static_cast<void>(cudaGetLastError());
      fail("the GPU is out of memory (", divide_up(bytes, 1 << 20),
           " MiB more were needed); lower the token ", "budget from ", state_->token_budget,
           " (--token-budget) or the maximum length, or use a smaller model");
    }
    check(status, "allocate memory");
    return memory;
  }

  void release(void* memory) const {
    cudaSetDevice(state_->index);
    cudaFreeAsync(memory, state_->stream.get());
  }

  std::shared_ptr<State> state_;
};

}  // namespace legere::gpu
