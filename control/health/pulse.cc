#include "control/health/pulse.h"

#include <utility>

namespace roundel {

Pulse::Pulse(std::span<Presence> presences, int self, Seconds timeout)
    : presences_(presences), self_(self), peers_(presences.size(), {0, Silence(timeout)}) {}

void Pulse::beat() {
  ++presences_[self_].beats;
  int frozen = -1;
  for (int index = 0; index < std::ssize(peers_); ++index) {
    Heard& peer = peers_[index];
    const std::uint64_t beats = presences_[index].beats;
    const bool is_heard = std::exchange(peer.beats, beats) != beats;
    is_heard || presences_[index].departed ? peer.silence.end() : peer.silence.count_beat();
    if (frozen < 0 && peer.silence.is_too_long()) frozen = index;
  }
  frozen_ = frozen;
}

std::optional<int> Pulse::find_frozen() const {
  const int frozen = frozen_;
  return frozen >= 0 ? std::optional(frozen) : std::nullopt;
}

}  // namespace roundel
