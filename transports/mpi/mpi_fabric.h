#pragma once

#include <mpi.h>

#include <vector>

#include "base/clock.h"
#include "transports/fabric.h"
#include "transports/mpi/messages.h"

namespace roundel {

/// Implements streams as tagged messages on a dedicated communicator. MPI only ever accesses
/// memory that this object keeps alive, so a stream can be abandoned at any moment.
class MpiFabric final : public Fabric {
 public:
  /// All ranks of `comm` must create theirs together.
  explicit MpiFabric(MPI_Comm comm);

  bool supports_tag(int tag) const override;
  std::unique_ptr<Stream> open(int peer, int tag) override;
  std::unique_ptr<Stream> open_matched(int peer, int tag) override;
  /// MPI registers the memory with the NIC itself, on first use.
  void register_region(const Region& region) override;
  void deregister_region(const Region& region) noexcept override;
  bool prepare_to_sleep(std::vector<pollfd>& watched) override;

  /// Sends a closing message to every peer.
  void close();
  /// Call this after `close`. It discards incoming messages, and frees the communicator once every
  /// peer has closed. If it were freed earlier, stray messages could arrive on the next
  /// communicator. Returns whether it has been freed.
  bool drain();

 private:
  void progress_while_busy();

  MPI_Comm comm_;
  MpiMessages messages_;
  int rank_ = 0;
  int size_ = 0;
  int highest_tag_ = 0;
  int closed_peers_ = 0;
  Clock::duration quickest_call_ = std::chrono::milliseconds(1);
};

}  // namespace roundel
