#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "transports/channel.h"
#include "transports/shm/doorbell.h"
#include "transports/shm/lifeline.h"
#include "transports/shm/mapping.h"
#include "transports/topology.h"

namespace roundel {

/// What a rank shows to the others on its machine.
struct Presence {
  Doorbell doorbell;
  alignas(64) std::atomic<bool> departed;
  std::array<char, 2048> reason;  ///< Written before `departed`. Empty after a clean exit.
  alignas(64) pthread_mutex_t lifeline;
};

/// The memory that the ranks of one machine share: one sparse, anonymous file, which needs no room
/// in /dev/shm and vanishes with its last user. Each channel has a fixed place in it, so opening
/// one takes no handshake.
class Machine {
 public:
  Machine(const Topology& topology, const Patience& patience);

  const Topology& topology() const { return topology_; }
  bool holds(std::span<const int> ranks) const;
  Presence& presence(int rank) const;
  Mapping map_channel(const ChannelKey& key, std::int64_t size) const;

  /// Throws if a rank of this machine has left with a failure.
  void check_failures() const;
  /// A rank of this machine that ended without leaving.
  std::optional<int> find_dead() const;
  void leave(std::string_view reason) const;

 private:
  const Topology& topology_;
  std::vector<int> ranks_;
  Descriptor file_;
  std::unique_ptr<Mapping> presences_;
  std::unique_ptr<Lifeline> lifeline_;
};

}  // namespace roundel
