#pragma once

#include <pthread.h>

#include <array>
#include <atomic>

#include "control/topology/doorbell.h"

namespace roundel {

/// What a rank shows to the others on its machine.
struct Presence {
  Doorbell doorbell;
  alignas(64) std::atomic<bool> departed;
  /// Set after `departed`, unless the exit is clean.
  std::atomic<bool> has_failed;
  alignas(64) std::atomic<std::uint64_t> beats;
  pthread_mutex_t lifeline;
  /// Written before `departed`.
  std::uint32_t exit_notice_bytes;
  std::array<char, 16384> exit_notice;
};

}  // namespace roundel
