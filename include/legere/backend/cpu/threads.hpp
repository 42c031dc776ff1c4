// Parallel loops on OpenMP, with a thread count for each call instead of a process-wide setting.
#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <functional>
#include <vector>

#include "legere/core/tensor.hpp"

namespace legere::cpu {

/// Sets the thread count that libraries see on this thread, until the end of the scope.
class ThreadCount {
 public:
  explicit ThreadCount(int threads) : before_(omp_get_max_threads()) { omp_set_num_threads(threads); }
  ThreadCount(const ThreadCount&) = delete;
  ThreadCount& operator=(const ThreadCount&) = delete;
  ~ThreadCount() { omp_set_num_threads(before_); }

 private:
  int before_;
};

/// Hands out the tasks 0 to count - 1. Each thread has a stretch of them, and then helps the others. Tasks go
/// in the order of their rows, so a core mostly reads what it wrote in the operation before: fetching that
/// from a core with another last cache is slow.
class TaskShares {
 public:
  TaskShares(int threads, Index count) : shares_(threads) {
    for (int i = 0; i < threads; ++i) {
      shares_[i].next = count * i / threads;
      shares_[i].end = count * (i + 1) / threads;
    }
  }

  /// Negative once none is left. `share` starts as the thread's number.
  Index take(int& share) {
    const auto count = static_cast<int>(shares_.size());
    for (int tried = 0; tried < count; ++tried, share = (share + 1) % count) {
      Share& from = shares_[share];
      if (from.next >= from.end) continue;  // Reading alone leaves its cache line shared.
      if (const Index task = from.next++; task < from.end) return task;
    }
    return -1;
  }

 private:
  struct alignas(64) Share {
    std::atomic<Index> next;
    Index end;
  };

  std::vector<Share> shares_;
};

/// Calls `work(0)`, and `work` on as many of the numbers up to threads - 1 as there are threads to be had.
inline void on_team(int threads, const std::function<void(int)>& work) {
  std::exception_ptr failure;  // An exception must not leave a parallel region.
  const auto guarded = [&](int member) {
    try {
      const ThreadCount alone(1);
      work(member);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  };
  if (threads == 1) {
    guarded(0);
  } else if (omp_in_parallel() != 0) {
#pragma omp taskgroup
    {
      for (int member = 1; member < threads; ++member) {
#pragma omp task firstprivate(member) shared(guarded)
        guarded(member);
      }
      guarded(0);
    }
  } else {
#pragma omp parallel num_threads(threads)
    guarded(omp_get_thread_num());
  }
  if (failure) std::rethrow_exception(failure);
}

/// Calls `make_worker()` once on each thread, then hands the workers the tasks 0 to count - 1. Libraries
/// called from a task run on its thread alone. Within another parallel loop, only its idle threads join in.
template <class MakeWorker>
void run_workers(int threads, Index count, const MakeWorker& make_worker) {
  TaskShares tasks(threads, count);
  on_team(count > 1 ? threads : 1, [&](int share) {
    if (Index task = tasks.take(share); task >= 0) {
      for (auto worker = make_worker(); task >= 0; task = tasks.take(share)) worker(task);
    }
  });
}

/// Calls `body(first, count)` on consecutive chunks of 0 to total - 1. The chunks do not depend on the thread
/// count, and so neither does a sum taken chunk by chunk.
template <class Body>
void for_chunks(int threads, Index total, Index chunk, const Body& body) {
  run_workers(threads, divide_up(total, chunk),
              [&] { return [&](Index task) { body(task * chunk, std::min(chunk, total - task * chunk)); }; });
}

inline constexpr Index rows_per_task = 32;

template <class Body>
void for_rows(int threads, Index rows, const Body& body) {
  for_chunks(threads, rows, rows_per_task, [&](Index first, Index count) {
    for (Index row = first; row < first + count; ++row) body(row);
  });
}

}  // namespace legere::cpu
