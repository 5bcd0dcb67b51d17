// The core's interface to the MPI module. No MPI type appears here.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "base/clock.h"
#include "base/module.h"
#include "control/bootstrap/bootstrap.h"
#include "transports/fabric.h"

namespace roundel {

/// Implemented by a `Bootstrap` that uses MPI, so that the same ranks can open an MPI fabric.
class ROUNDEL_API MpiCommunicator {
 public:
  /// Throws with the reason if this rank cannot call `open_fabric`.
  virtual void require_fabric() const = 0;
  /// The fabric outlives the bootstrap.
  virtual std::unique_ptr<Fabric> open_fabric() = 0;

 protected:
  ~MpiCommunicator() = default;
};

/// The module's entry point. MPI is process-wide, so there is one, and it is never destroyed.
class MpiModule {
 public:
  virtual std::string library_version() const = 0;
  /// Initializes MPI unless it already is, and returns the size of MPI_COMM_WORLD.
  virtual int start(Clock::time_point deadline) = 0;
  /// Creates a bootstrap on the MPI_Comm at `comm`, or else on the given world `ranks`, or else on
  /// MPI_COMM_WORLD.
  virtual std::unique_ptr<Bootstrap> bootstrap(const void* comm, std::span<const int> ranks,
                                               const Deadline& deadline) = 0;
  /// Records that a peer has died. MPI is then not called again, not even to finalize it.
  virtual void note_lost_peer() = 0;

 protected:
  ~MpiModule() = default;
};

/// Loads the module for the MPI that the program already uses, or else for the launcher's. Later
/// calls return the same module.
MpiModule& load_mpi_module();

}  // namespace roundel
