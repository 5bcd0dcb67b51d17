#pragma once

#include <mpi.h>

#include <deque>
#include <optional>
#include <vector>

#include "transports/fabric.h"

namespace roundel {

/// Implements streams as tagged messages on a dedicated communicator. MPI only ever accesses
/// buffers that this object owns, so a stream can be abandoned at any moment.
class MpiFabric final : public Fabric {
 public:
  explicit MpiFabric(MPI_Comm comm);

  std::unique_ptr<Stream> open(int peer, int tag) override;
  bool prepare_to_sleep(std::vector<pollfd>& watched) override;

  /// Sends a closing message to every peer.
  void close();
  /// Call this after `close`. It discards incoming messages, and frees the communicator once every
  /// peer has closed. If it were freed earlier, stray messages could arrive on the next
  /// communicator. Returns whether it has been freed.
  bool drain();

 private:
  class MessageStream;

  struct Message {
    MPI_Request request = MPI_REQUEST_NULL;
    /// At least `size` long.
    std::vector<std::byte> buffer;
    std::size_t size = 0;
  };
  using Messages = std::deque<Message>;

  Message& add_message(Messages& to, std::size_t size);
  void recycle_first(Messages& of);
  void send(Message& message, int peer, int tag, decltype(&MPI_Isend) start);
  /// Starts to receive the next matching message, if there is one, and returns its tag.
  std::optional<int> start_receive(Messages& into, int peer, int tag);

  MPI_Comm comm_;
  int size_ = 0;
  int highest_tag_ = 0;
  int closed_peers_ = 0;
  bool is_awaited_ = false;
  /// Pending messages that no stream owns.
  Messages orphans_;
  /// Reused, since an RDMA library would otherwise register new memory for each message.
  std::vector<std::vector<std::byte>> spare_buffers_;
};

}  // namespace roundel
