#pragma once

#include <string>

#include "control/bootstrap/star.h"

namespace roundel {

/// Processes or threads of one machine, each connected to the first by a local socket. It is the
/// bootstrap of a launch without MPI, and how shared memory is handed out under any launch.
class LocalRendezvous final : public Star {
 public:
  LocalRendezvous(const std::string& name, const Key& key, int rank, int size,
                  const Deadline& deadline);

  /// Everyone gets the descriptor that the first member passes in.
  Descriptor share(Descriptor descriptor);

 private:
  EncryptedSocket join(const std::string& name, const Key& key) const;
};

}  // namespace roundel
