#pragma once

#include <pthread.h>

#include <array>
#include <atomic>

#include "control/topology/doorbell.h"

namespace roundel {

/// A rank's liveness and exit state, in the memory that it shares with the ranks of its machine.
struct SharedRankState {
  Doorbell doorbell;
  alignas(64) std::atomic<bool> departed;
  /// Set after `departed`, unless the exit is clean.
  std::atomic<bool> has_failed;
  alignas(64) std::atomic<std::uint64_t> beats;
  pthread_mutex_t liveness_mutex;
  /// Written before `departed`.
  std::uint32_t exit_notice_bytes;
  std::array<char, 16384> exit_notice;
};

}  // namespace roundel
