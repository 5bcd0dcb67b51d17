#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "control/agent/agent_client.h"
#include "control/connect/tcp_network.h"
#include "control/topology/shared_segment.h"
#include "roundel/runtime.h"

namespace roundel {

/// Detects the failure or exit of other ranks, and announces this rank's own. It monitors ranks on
/// this machine through shared memory, and all others through heartbeats.
class HealthMonitor {
 public:
  /// `network` is null if the job uses only shared memory. `on_silent_loss`, if given, is called
  /// when a peer is lost without an exit notice, since a library such as MPI might wait for it
  /// forever.
  HealthMonitor(const Topology& topology, const Settings& settings,
                std::function<void()> on_silent_loss, const AgentClient& agent,
                SharedSegment& segment, TcpNetwork* network);

  StatusStore& status_store() const {
    return network_ != nullptr ? network_->heartbeats().status_store() : *shm_status_store_;
  }

  /// The counter of a controller's completed rounds, which goes into this rank's exit notice.
  std::uint64_t& rounds_of(const ChannelKey& controller) { return rounds_[controller]; }
  /// Once no member can need them any more.
  void forget_rounds_of(const ChannelKey& controller) { rounds_.erase(controller); }
  /// Whether the rank is known to have left the job.
  bool has_left(int rank) const;
  /// Throws `peer_lost` if a member has left the job before it completed that round.
  void require_members(const ChannelKey& controller, std::uint64_t round) const;
  /// Throws if a rank has died, frozen or failed.
  void check_peers();
  /// The error for a rank whose process has died, if there is one. Thread-safe.
  std::optional<Error> find_death() const;
  /// The error for a failure that is already known. Cheap and thread-safe.
  std::optional<Error> known_failure() const;
  /// Throws if the launcher has ended this generation. Thread-safe.
  HostChange check_job() const;

  /// These send this rank's exit notice, after a clean shutdown or after an error.
  void leave(std::string_view detail);
  void leave_after(const Error& error);

 private:
  std::optional<ExitNotice> find_failure() const;
  void send_exit_notice(Failure cause);

  const Topology& topology_;
  int generation_;
  std::function<void()> on_silent_loss_;
  const AgentClient& agent_;
  SharedSegment& segment_;
  TcpNetwork* network_;
  std::unique_ptr<StatusStore> shm_status_store_;
  SequenceNumbers rounds_;
};

}  // namespace roundel
