#pragma once

#include <mpi.h>

#include <deque>
#include <optional>
#include <vector>

#include "transports/fabric.h"

namespace roundel {

/// Streams as tagged messages, on a communicator of their own. MPI only ever holds buffers that
/// this object keeps alive, so a stream can be abandoned at any moment.
class MpiFabric final : public Fabric {
 public:
  explicit MpiFabric(MPI_Comm comm);

  std::unique_ptr<Stream> open(int peer, int tag) override;
  bool prepare_to_sleep(std::vector<pollfd>& watched) override;

  /// Sends every peer a last message.
  void close();
  /// After `close`: discards what arrives, and frees the communicator once every peer has closed.
  /// Freed any earlier, its stray messages could surface in the next one. Returns whether it did.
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
  /// Begins to receive the next such message, if there is one, and returns its tag.
  std::optional<int> take_in(Messages& into, int peer, int tag);

  MPI_Comm comm_;
  int size_ = 0;
  int highest_tag_ = 0;
  int closed_peers_ = 0;
  bool is_awaited_ = false;
  /// Those that no stream will complete.
  Messages orphans_;
  /// Reused, since an RDMA library would otherwise register new memory for each message.
  std::vector<std::vector<std::byte>> spare_buffers_;
};

}  // namespace roundel
