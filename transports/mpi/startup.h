// How all ranks together open the MPI fabric, or find out that they cannot.
#pragma once

#include "transports/fabric_table.h"

namespace roundel {

/// Whether the ranks met through an MPI that any thread may call.
bool probe_mpi_fabric(const FabricContext& context);
OpenFabric open_mpi_fabric(const FabricContext& context);

}  // namespace roundel
