#pragma once

#include <mpi.h>

#include <map>
#include <utility>

#include "transports/link.h"

namespace roundel {

/// A link on a communicator of its own. MPI only ever holds buffers that this object keeps alive.
class MpiLink final : public Link {
 public:
  explicit MpiLink(MPI_Comm comm);

  void send(int peer, int tag, std::span<const std::byte> bytes,
            std::shared_ptr<const void> owner) override;
  bool receive(int peer, int tag, std::vector<std::byte>& into) override;
  void progress() override;

  /// Sends every peer a last message.
  void close();
  /// After `close`: discards what arrives, and frees the communicator once every peer has closed.
  /// Freed any earlier, its stray messages could surface in the next one. Returns whether it did.
  bool drain();

 private:
  struct Send {
    MPI_Request request;
    std::shared_ptr<const void> owner;
  };
  struct Receive {
    MPI_Request request = MPI_REQUEST_NULL;
    std::vector<std::byte> bytes;
  };

  MPI_Comm comm_;
  int size_ = 0;
  int closed_peers_ = 0;
  std::vector<Send> sends_;
  std::map<std::pair<int, int>, Receive> receives_;
};

}  // namespace roundel
