// Collectives on GPU memory. Each enqueues its work on the device's stream and returns; only those
// that pass through the host have to wait for the device on the way.
#pragma once

#include <span>

#include "base/task.h"
#include "collectives/communicator.h"
#include "collectives/cuda/device.h"
#include "collectives/cuda/nccl_communicator.h"
#include "collectives/cuda/packer.h"

namespace roundel {

/// A plan, and what all members have agreed to run it with.
struct GpuJob {
  Device& device;
  const Plan& plan;
  const Packer& packer;
  /// Whether every member can use its tensors where they lie.
  bool in_place;
  /// The fusion buffer, cut to the size of the members' smallest.
  std::span<std::byte> buffer;
};

/// Those that have not been started are null.
struct GpuCommunicators {
  std::shared_ptr<NcclCommunicator> all;
  /// The ranks of this host.
  std::shared_ptr<NcclCommunicator> within;
  /// This rank's peers on the other hosts, through NCCL and through Roundel's own transport.
  std::shared_ptr<NcclCommunicator> between;
  std::unique_ptr<Communicator> between_on_host;
};

/// Runs any pattern as NCCL calls among all ranks.
Task<> run_flat(const GpuJob& job, const GpuCommunicators& comms);

/// Packs into pinned memory, runs the CPU's algorithm there, and unpacks from it.
Task<> run_staged(const GpuJob& job, Communicator& all);
/// The same, for each of Adasum's passes.
Task<> run_staged_adasum(const GpuJob& job, Communicator& all);

/// Reduce-scatter within the host, allreduce of each shard between hosts, allgather within the
/// host.
Task<> allreduce_hierarchical(const GpuJob& job, const GpuCommunicators& comms);
/// The same, but shards cross between hosts through pinned memory and the network.
Task<> allreduce_hierarchical_host(const GpuJob& job, const GpuCommunicators& comms);
/// The same three stages for a plan with compression, which applies only to the middle one.
/// `within` is null if each host has one rank.
Task<> allreduce_compressed(const GpuJob& job, const NcclCommunicator* within,
                            const NcclCommunicator& between);

}  // namespace roundel
