#pragma once

#include <memory>
#include <optional>

#include <functional>
#include "control/agent/agent_client.h"
#include "control/connect/tcp_network.h"
#include "control/topology/shared_segment.h"
#include "roundel/runtime.h"

namespace roundel {

/// Knows whether the other ranks are still there, and tells them when this one leaves. It hears
/// from this machine's ranks through shared memory, and from the rest through heartbeats.
class HealthMonitor {
 public:
  /// `network` is null if everything travels through shared memory. `on_silent_loss`, if given, is
  /// called when a peer has gone without notice, so that a library might wait for it for ever.
  HealthMonitor(const Topology& topology, const Settings& settings,
                std::function<void()> on_silent_loss, const AgentClient& agent,
                SharedSegment& machine, TcpNetwork* network);

  StatusStore& status_store() const {
    return network_ != nullptr ? network_->heartbeats().status_store() : *shm_status_store_;
  }

  /// Where a team counts the rounds that it has completed, for this rank's exit notice.
  std::uint64_t& rounds_of(const ChannelKey& controller) { return rounds_[controller]; }
  /// Throws `peer_lost` if a member has left the job before it completed that round.
  void require_members(const ChannelKey& controller, std::uint64_t round) const;
  /// Throws if a rank has died, frozen or failed.
  void check_peers();
  /// The error for a rank whose process is gone. Any thread may ask.
  std::optional<Error> find_death() const;
  /// The error for a failure that is known already. It is quick, and any thread may ask.
  std::optional<Error> known_failure() const;
  /// Throws if the launcher has ended this generation. Any thread may call it.
  HostChange check_job() const;

  /// Both tell the others that this rank takes no more steps.
  void leave(std::string_view circumstance);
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
