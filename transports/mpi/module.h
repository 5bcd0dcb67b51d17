// What the core sees of the MPI module. No MPI type appears here.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "base/clock.h"
#include "base/module.h"
#include "transports/bootstrap.h"

namespace roundel {

/// MPI is process-wide, so there is one of these, and it is never destroyed.
class MpiModule {
 public:
  virtual std::string library_version() const = 0;
  /// Starts MPI unless somebody has, and returns the size of MPI_COMM_WORLD.
  virtual int start(Clock::time_point deadline) = 0;
  /// On the communicator at `comm`, or else on the given `ranks` of the world, or else on all.
  virtual std::unique_ptr<Bootstrap> bootstrap(const void* comm, std::span<const int> ranks,
                                               const Patience& patience) = 0;
  /// Records that a peer has died. MPI is then not called again, not even to finalize it.
  virtual void note_lost_peer() = 0;

 protected:
  ~MpiModule() = default;
};

/// The module for the MPI that the program already uses, or else for the launcher's. The first
/// answer stands.
MpiModule& load_mpi_module();

}  // namespace roundel
