#pragma once

#include <string>

#include "control/bootstrap/star_bootstrap.h"

namespace roundel {

/// A bootstrap for processes or threads on one machine, each connected to rank 0 by a Unix socket.
/// It starts single-machine jobs without MPI, and distributes shared memory in every job.
class LocalRendezvous final : public StarBootstrap {
 public:
  LocalRendezvous(const std::string& name, const Key& key, int rank, int size,
                  const Deadline& deadline);

  /// Broadcasts rank 0's file descriptor.
  Descriptor share(Descriptor descriptor);

 private:
  EncryptedSocket join(const std::string& name, const Key& key) const;
};

}  // namespace roundel
