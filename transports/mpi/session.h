#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "base/clock.h"
#include "transports/mpi/mpi_fabric.h"

namespace roundel {

/// Initializes and finalizes MPI for this process. MPI starts once, and outlives every runtime.
class MpiSession {
 public:
  static MpiSession& instance();

  /// Initializes MPI unless the program has done so. In that case it is also finalized at exit.
  void start(Clock::time_point deadline);
  /// Creates a fabric on `comm` whose destructor neither waits for peers nor frees buffers that MPI
  /// still uses.
  std::unique_ptr<Fabric> adopt(MPI_Comm comm);
  void note_lost_peer() { lost_peer_ = true; }

 private:
  class FabricHandle;

  void retire(std::unique_ptr<MpiFabric> fabric);
  /// Returns whether no retired fabric is left.
  bool drain_retired();
  void end(int exit_status);

  std::mutex mutex_;
  std::vector<std::unique_ptr<MpiFabric>> retired_;
  std::atomic<bool> lost_peer_ = false;
  int owner_pid_ = 0;
};

}  // namespace roundel
