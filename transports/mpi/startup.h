// Opens the MPI fabric on all ranks, or fails on all.
#pragma once

#include "transports/fabric_table.h"

namespace roundel {

/// Whether the ranks were bootstrapped through an MPI that has MPI_THREAD_MULTIPLE.
bool probe_mpi_fabric(const FabricContext& context);
OpenFabric open_mpi_fabric(const FabricContext& context);

}  // namespace roundel
