// Collectives for a group that spans hosts. Whatever several members of a host need or provide
// crosses the network once for all of them. Each is a pipeline whose stages, within the host and
// between hosts, work on different chunks at the same time.
#pragma once

#include "base/task.h"
#include "collectives/communicator.h"
#include "collectives/plan.h"

namespace roundel::hierarchical {

/// The hosts' leaders swap whole totals up the tree: log2(hosts) steps.
Task<> allreduce_doubling(Communicator& comm, const Plan& plan);
/// Each host reduces one share of every chunk for all: 2 (hosts - 1) / hosts of the bytes.
Task<> allreduce_direct(Communicator& comm, const Plan& plan);
/// About as many bytes, in 2 log2(hosts) steps with as few peers.
Task<> allreduce_halving(Communicator& comm, const Plan& plan);
/// Like `direct`, in blocks of int8, whose owners do not follow their place in the plan.
Task<> allreduce_quantized(Communicator& comm, const Plan& plan);

Task<> reducescatter(Communicator& comm, const Plan& plan);
/// Each member's data goes down a tree of hosts, in which a host passes it on to `fan_out` others.
Task<> allgather(Communicator& comm, const Plan& plan, int fan_out);
Task<> alltoall(Communicator& comm, const Plan& plan);

}  // namespace roundel::hierarchical
