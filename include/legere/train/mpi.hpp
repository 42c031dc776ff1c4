// Ranks over MPI, in a build that defines LEGERE_WITH_MPI (CMake: link legere::mpi). The caller starts and
// ends MPI. With LEGERE_WITH_NCCL too, gradients go from GPU to GPU; without it, they pass through the hosts.
#pragma once

#ifdef LEGERE_WITH_MPI
#include <mpi.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <string>
#include <vector>

#include "legere/core/ranks.hpp"
#include "legere/train/nccl.hpp"

namespace legere {
namespace mpi {

// MPI's default handler ends the job on any error, so no call's result needs a check.

inline std::vector<std::string> gather(MPI_Comm world, int count, const std::string& own) {
  const auto size = static_cast<std::int64_t>(own.size());
  std::vector<std::int64_t> wide_sizes(count);
  MPI_Allgather(&size, 1, MPI_INT64_T, wide_sizes.data(), 1, MPI_INT64_T, world);
  const std::int64_t total = std::reduce(wide_sizes.begin(), wide_sizes.end());
  require(total <= std::numeric_limits<int>::max(), "the ranks' results exceed 2 GiB; split the data");
  const std::vector<int> sizes(wide_sizes.begin(), wide_sizes.end());
  std::vector<int> starts(count);
  std::exclusive_scan(sizes.begin(), sizes.end(), starts.begin(), 0);
  std::string all(total, '\0');
  MPI_Allgatherv(own.data(), static_cast<int>(size), MPI_BYTE, all.data(), sizes.data(), starts.data(),
                 MPI_BYTE, world);
  std::vector<std::string> texts(count);
  for (int rank = 0; rank < count; ++rank) texts[rank] = all.substr(starts[rank], sizes[rank]);
  return texts;
}

/// In pieces, since MPI counts in int and takes scratch memory in proportion to a call.
inline void sum_through_hosts(MPI_Comm world, const Device& device, Tensor flat) {
  constexpr Index piece_size = Index{1} << 22;
  const bool on_host = device.info().on_host;
  std::vector<std::byte> staging(on_host ? 0 : piece_size * size_of(flat.type));
  for (Index first = 0; first < flat.columns; first += piece_size) {
    const Tensor piece = flat.column_range(first, std::min(piece_size, flat.columns - first));
    Tensor host = piece;
    if (!on_host) host.data = staging.data();
    if (!on_host) device.download(piece, host);
    MPI_Allreduce(MPI_IN_PLACE, host.data, static_cast<int>(host.columns),
                  flat.type == DType::fp64 ? MPI_DOUBLE : MPI_FLOAT, MPI_SUM, world);
    if (!on_host) device.upload(host, piece);
  }
}

}  // namespace mpi

/// For FitOptions and PredictOptions. Every rank of `world` must call it.
inline Ranks mpi_ranks(MPI_Comm world = MPI_COMM_WORLD) {
  Transport transport;
  MPI_Comm_rank(world, &transport.index);
  MPI_Comm_size(world, &transport.count);
  MPI_Comm machine = MPI_COMM_NULL;
  MPI_Comm_split_type(world, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine);
  MPI_Comm_rank(machine, &transport.index_on_machine);
  MPI_Comm_size(machine, &transport.count_on_machine);
  MPI_Comm_free(&machine);
  transport.gather = [world, count = transport.count](const std::string& own) {
    return mpi::gather(world, count, own);
  };
  transport.sum = [world](const Device& device, Tensor flat) { mpi::sum_through_hosts(world, device, flat); };
#ifdef LEGERE_WITH_NCCL
  transport.sum = [hosts = transport, nccl = std::make_shared<NcclSum>()](const Device& device, Tensor flat) {
    if (device.info().on_host || !nccl->sum(hosts, device, flat)) hosts.sum(device, flat);
  };
#endif
  return Ranks(transport);
}

}  // namespace legere
#endif
