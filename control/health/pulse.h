#pragma once

#include <atomic>
#include <optional>
#include <span>
#include <vector>

#include "control/health/heartbeat.h"
#include "control/topology/presence.h"

namespace roundel {

/// Heartbeats among the ranks of a machine: each raises a count that the others look at.
class Pulse {
 public:
  Pulse(std::span<Presence> presences, int self, Seconds timeout);

  Seconds interval() const { return peers_[0].silence.beat(); }
  /// One thread calls it at that interval.
  void beat();
  /// The position of a rank that has been silent for too long. Any thread may ask.
  std::optional<int> find_frozen() const;

 private:
  struct Heard {
    std::uint64_t beats;
    Silence silence;
  };

  std::span<Presence> presences_;
  int self_;
  std::vector<Heard> peers_;
  std::atomic<int> frozen_ = -1;
};

}  // namespace roundel
