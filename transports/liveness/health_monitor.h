#pragma once

#include <memory>
#include <optional>

#include "roundel/runtime.h"
#include "transports/liveness/agent_client.h"
#include "transports/shm/machine.h"
#include "transports/tcp/tcp_network.h"

namespace roundel {

/// Knows whether the other ranks are still there, and tells them when this one leaves. It hears
/// from this machine's ranks through shared memory, and from the rest through heartbeats.
class HealthMonitor {
 public:
  /// `network` is null if everything travels through shared memory.
  HealthMonitor(const Topology& topology, const Settings& settings, bool uses_mpi,
                const AgentClient& agent, Machine& machine, TcpNetwork* network);

  Board& board() const {
    return network_ != nullptr ? network_->heartbeats().board() : *shm_board_;
  }

  /// Where a team counts the rounds that it has completed, for this rank's exit notice.
  std::uint64_t& rounds_of(const ChannelKey& team) { return rounds_[team]; }
  /// Throws `peer_lost` if a member has left the job before it completed that round.
  void require_members(const ChannelKey& team, std::uint64_t round) const;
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
  bool uses_mpi_;
  const AgentClient& agent_;
  Machine& machine_;
  TcpNetwork* network_;
  std::unique_ptr<Board> shm_board_;
  SequenceNumbers rounds_;
};

}  // namespace roundel
