#include "transports/mpi/startup.h"

#include "base/errors.h"
#include "control/bootstrap/agreement.h"
#include "transports/mpi/module.h"

namespace roundel {
namespace {

Agreement check_mpi_on_all_ranks(const FabricContext& context) {
  return try_on_all(context.bootstrap, context.topology, [&] {
    const auto* communicator = dynamic_cast<const MpiCommunicator*>(&context.bootstrap);
    if (communicator == nullptr) reject("this job was started without MPI");
    communicator->require_fabric();
    return "";
  });
}

}  // namespace

bool probe_mpi_fabric(const FabricContext& context) {
  return !check_mpi_on_all_ranks(context).problem;
}

OpenFabric open_mpi_fabric(const FabricContext& context) {
  check_mpi_on_all_ranks(context).require();
  OpenFabric opened;
  try_on_all(context.bootstrap, context.topology, [&] {
    opened.fabric = dynamic_cast<MpiCommunicator&>(context.bootstrap).open_fabric();
    return "";
  }).require();
  // After a failed measurement, messages may never be delivered, so neither the fabric nor
  // MPI_Finalize may wait for them.
  if (context.bootstrap.uses_mpi()) {
    opened.on_failed_measurement = [] { load_mpi_module().note_lost_peer(); };
  }
  return opened;
}

}  // namespace roundel
