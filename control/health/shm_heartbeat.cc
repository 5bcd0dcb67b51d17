#include "control/health/shm_heartbeat.h"

#include <utility>

namespace roundel {

ShmHeartbeat::ShmHeartbeat(std::span<SharedRankState> states, int self, Seconds timeout)
    : states_(states), self_(self), peers_(states.size(), {0, SilenceTimer(timeout)}) {}

void ShmHeartbeat::beat() {
  ++states_[self_].beats;
  int frozen = -1;
  for (int index = 0; index < std::ssize(peers_); ++index) {
    PeerState& peer = peers_[index];
    const std::uint64_t beats = states_[index].beats;
    const bool has_advanced = std::exchange(peer.beats, beats) != beats;
    has_advanced || states_[index].departed ? peer.silence.reset() : peer.silence.tick();
    if (frozen < 0 && peer.silence.has_expired()) frozen = index;
  }
  frozen_ = frozen;
}

std::optional<int> ShmHeartbeat::find_frozen() const {
  const int frozen = frozen_;
  return frozen >= 0 ? std::optional(frozen) : std::nullopt;
}

}  // namespace roundel
