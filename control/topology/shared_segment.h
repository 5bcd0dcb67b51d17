#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "base/clock.h"
#include "control/health/exit_notice.h"
#include "control/health/liveness_lock.h"
#include "control/topology/channel_key.h"
#include "control/topology/mapping.h"
#include "control/topology/topology.h"

namespace roundel {

/// The shared memory of the ranks on one machine. It is one sparse, anonymous file, which needs no
/// space in /dev/shm and is freed when its last user exits. Each channel has a fixed offset in it,
/// so opening a channel needs no handshake.
class SharedSegment {
 public:
  SharedSegment(const Topology& topology, Seconds peer_timeout, const Deadline& deadline);

  const Topology& topology() const { return topology_; }
  bool holds(std::span<const int> ranks) const;
  SharedRankState& rank_state(int rank) const;
  Mapping map_channel(const ChannelKey& key, std::int64_t size) const;
  Mapping map_status_store(std::int64_t size) const;

  /// The rank must have departed.
  ExitNotice exit_notice_of(int rank) const;
  /// The exit notice for a rank of this machine that has failed, died or frozen.
  std::optional<ExitNotice> failure() const;
  /// Like `failure`, but finds only a rank that announced its own failure, which is cheap.
  std::optional<ExitNotice> announced_failure() const;
  void leave(ExitNotice notice) const;

 private:
  const Topology& topology_;
  std::vector<int> ranks_;
  Seconds peer_timeout_;
  Descriptor file_;
  std::unique_ptr<Mapping> states_;
  std::unique_ptr<ShmHeartbeat> heartbeat_;
  std::unique_ptr<LivenessLock> liveness_lock_;
};

}  // namespace roundel
