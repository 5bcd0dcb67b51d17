// Opens the verbs fabric on all ranks, or fails on all.
#pragma once

#include "transports/fabric_table.h"

namespace roundel {

/// Whether any rank has an RDMA device. It stays false once a trial has failed in this process, so
/// that an elastic job does not wait for the same failure in every generation.
bool probe_verbs_fabric(const FabricContext& context);
/// The fabric may reach only some peers, since a host's ports may be on separate rails.
OpenFabric open_verbs_fabric(const FabricContext& context);

}  // namespace roundel
