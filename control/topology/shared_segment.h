#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "base/clock.h"
#include "control/health/exit_notice.h"
#include "control/health/lifeline.h"
#include "control/topology/channel_key.h"
#include "control/topology/mapping.h"
#include "control/topology/topology.h"

namespace roundel {

/// The memory that the ranks of one machine share: one sparse, anonymous file, which needs no room
/// in /dev/shm and vanishes with its last user. Each channel has a fixed place in it, so opening
/// one takes no handshake.
class SharedSegment {
 public:
  SharedSegment(const Topology& topology, Seconds peer_timeout, const Deadline& deadline);

  const Topology& topology() const { return topology_; }
  bool holds(std::span<const int> ranks) const;
  Presence& presence(int rank) const;
  Mapping map_channel(const ChannelKey& key, std::int64_t size) const;
  Mapping map_status_store(std::int64_t size) const;

  /// Of a rank that has departed.
  ExitNotice exit_notice_of(int rank) const;
  /// A rank of this machine that has failed, died or frozen.
  std::optional<ExitNotice> failure() const;
  /// Only one that has said so, which is quick to find.
  std::optional<ExitNotice> announced_failure() const;
  void leave(ExitNotice notice) const;

 private:
  const Topology& topology_;
  std::vector<int> ranks_;
  Seconds peer_timeout_;
  Descriptor file_;
  std::unique_ptr<Mapping> presences_;
  std::unique_ptr<Pulse> pulse_;
  std::unique_ptr<Lifeline> lifeline_;
};

}  // namespace roundel
