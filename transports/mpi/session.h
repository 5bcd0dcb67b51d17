#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "base/clock.h"
#include "transports/mpi/mpi_fabric.h"

namespace roundel {

/// MPI's life in this process. It starts once, and outlives every runtime.
class MpiSession {
 public:
  static MpiSession& instance();

  /// Starts MPI unless the program has. If this call starts it, the process's exit ends it.
  void start(Clock::time_point deadline);
  /// Wraps a fabric so that destroying it neither waits for peers nor frees what MPI still holds.
  std::unique_ptr<Fabric> adopt(MPI_Comm comm);
  void note_lost_peer() { lost_peer_ = true; }

 private:
  class Lease;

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
