// Collectives for a communicator that spans hosts. Data that several members of a host need or
// provide crosses the network only once.
//
// Each algorithm is a pipeline. It cuts the message into *chunks*, and its *stages* are coroutines
// that work on different chunks at the same time, some within the host and some between hosts. The
// terms used in this folder:
//
//   local rank  A member's index among the members on its host.
//   leader      The member with local rank 0.
//   partial     The reduction of one host's inputs.
//   total       The reduction of several hosts' partials, before it is scaled and rounded.
//   share       The part of a chunk that one host, its owner, reduces for all.
//   rail        The members with the same local rank on all hosts (rail.h).
//   relay       The member that sends or receives for a member of another host (host_map.h).
#pragma once

#include "base/task.h"
#include "collectives/communicator.h"
#include "collectives/plan.h"

namespace roundel::hierarchical {

/// Recursive doubling: the leaders exchange whole totals, in log2(hosts) steps.
Task<> allreduce_doubling(Communicator& comm, const Plan& plan);
/// A direct reducescatter and allgather. A host sends 2 (hosts - 1) / hosts of the message.
Task<> allreduce_direct(Communicator& comm, const Plan& plan);
/// Recursive halving and doubling: about as many bytes, in 2 log2(hosts) steps, to few peers.
Task<> allreduce_halving(Communicator& comm, const Plan& plan);
/// Like `direct`, but in blocks of int8, whose owners do not depend on fusion (block_shares.h).
Task<> allreduce_quantized(Communicator& comm, const Plan& plan);

Task<> reducescatter(Communicator& comm, const Plan& plan);
/// Each member's data goes down a tree of hosts, in which a host forwards it to `fan_out` others.
Task<> allgather(Communicator& comm, const Plan& plan, int fan_out);
Task<> alltoall(Communicator& comm, const Plan& plan);

}  // namespace roundel::hierarchical
