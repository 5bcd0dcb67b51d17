#pragma once

#include <atomic>
#include <optional>
#include <span>
#include <vector>

#include "control/health/silence_timer.h"
#include "control/topology/shared_rank_state.h"

namespace roundel {

/// Heartbeats between the ranks of one machine. Each rank increments a counter in shared memory,
/// and watches the counters of the others.
class ShmHeartbeat {
 public:
  ShmHeartbeat(std::span<SharedRankState> states, int self, Seconds timeout);

  Seconds interval() const { return peers_[0].silence.interval(); }
  /// One thread must call this once per `interval`.
  void beat();
  /// The index of a rank whose heartbeat has timed out. Thread-safe.
  std::optional<int> find_frozen() const;

 private:
  struct PeerState {
    std::uint64_t beats;
    SilenceTimer silence;
  };

  std::span<SharedRankState> states_;
  int self_;
  std::vector<PeerState> peers_;
  std::atomic<int> frozen_ = -1;
};

}  // namespace roundel
