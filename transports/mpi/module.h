// What the core sees of the MPI module. No MPI type appears here.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "base/clock.h"
#include "base/module.h"
#include "control/bootstrap/bootstrap.h"
#include "transports/fabric.h"

namespace roundel {

/// The other face of a bootstrap that goes through MPI: the same ranks can open a fabric.
class ROUNDEL_API MpiCommunicator {
 public:
  /// Throws why this rank cannot `open_fabric`, if it cannot.
  virtual void require_fabric() const = 0;
  /// The fabric outlives the bootstrap.
  virtual std::unique_ptr<Fabric> open_fabric() = 0;

 protected:
  ~MpiCommunicator() = default;
};

/// MPI is process-wide, so there is one of these, and it is never destroyed.
class MpiModule {
 public:
  virtual std::string library_version() const = 0;
  /// Starts MPI unless somebody has, and returns the size of MPI_COMM_WORLD.
  virtual int start(Clock::time_point deadline) = 0;
  /// On the communicator at `comm`, or else on the given `ranks` of the world, or else on all.
  virtual std::unique_ptr<Bootstrap> bootstrap(const void* comm, std::span<const int> ranks,
                                               const Deadline& deadline) = 0;
  /// Records that a peer has died. MPI is then not called again, not even to finalize it.
  virtual void note_lost_peer() = 0;

 protected:
  ~MpiModule() = default;
};

/// The module for the MPI that the program already uses, or else for the launcher's. The first
/// answer stands.
MpiModule& load_mpi_module();

}  // namespace roundel
