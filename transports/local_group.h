#pragma once

#include <string>

#include "transports/meeting/star.h"

namespace roundel {

/// Processes or threads of one machine, each connected to the first by a local socket. It is the
/// bootstrap of a launch without MPI, and how shared memory is handed out under any launch.
class LocalGroup final : public Star {
 public:
  LocalGroup(const std::string& name, const Key& key, int rank, int size, const Patience& patience);

  /// Everyone gets the descriptor that the first member passes in.
  Descriptor share(Descriptor descriptor);

 private:
  EncryptedSocket join(const std::string& name, const Key& key) const;
};

}  // namespace roundel
