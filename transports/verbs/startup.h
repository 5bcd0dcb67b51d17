// How all ranks together open the verbs fabric, or find out that they cannot.
#pragma once

#include "transports/fabric_table.h"

namespace roundel {

/// Whether any rank has an RDMA device. It is false once a trial has failed in this process, or
/// each generation of an elastic job would wait for the same failure.
bool probe_verbs_fabric(const FabricContext& context);
/// A host's ports may be on rails that do not reach each other, so it may reach only some peers.
OpenFabric open_verbs_fabric(const FabricContext& context);

}  // namespace roundel
