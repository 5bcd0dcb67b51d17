#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "base/settings.h"
#include "roundel/runtime.h"
#include "transports/board.h"
#include "transports/bootstrap.h"
#include "transports/channel.h"
#include "transports/interconnect.h"
#include "transports/liveness/launcher_line.h"
#include "transports/shm/machine.h"
#include "transports/topology.h"

namespace roundel {

/// This rank's connection to the job: picks the medium of each channel, and watches the peers.
class Transport {
 public:
  Transport(Bootstrap& bootstrap, const Settings& settings, const Log& log,
            const Patience& patience);

  const Topology& topology() const { return topology_; }
  bool uses_mpi() const { return uses_mpi_; }
  /// Of an elastic job, or -1.
  int generation() const { return generation_; }
  Doorbell& doorbell() const { return doorbell_; }
  Board& board() const { return interconnect_ ? interconnect_->watch().board() : *shm_board_; }
  /// Null unless the job is networked.
  SideLines* side_lines() { return interconnect_ ? &interconnect_->side_lines() : nullptr; }
  const LauncherLine& launcher() const { return launcher_; }

  /// "shm", "mpi", "tcp" or "verbs". In a job of one host, the last two are empty.
  std::string_view within_hosts() const;
  std::string_view between_hosts() const { return name_between_hosts(Flow::inputs); }
  std::string_view negotiation_between_hosts() const {
    return name_between_hosts(Flow::negotiation);
  }
  /// For each rank, why its interfaces and RDMA ports were chosen or rejected.
  const std::vector<std::vector<std::string>>& verdicts() const { return verdicts_; }
  /// Whether anything travels by other means than shared memory.
  bool is_networked() const { return interconnect_ != nullptr; }

  /// `members`, grouped by host as far as this transport tells hosts apart.
  std::vector<std::vector<int>> hosts_of(std::span<const int> members) const;
  /// A channel among all members as equals, wherever they are.
  std::unique_ptr<Channel> open(const ChannelKey& key);
  std::unique_ptr<Stream> connect(int peer, int tag, Flow flow) {
    return interconnect_->connect(peer, tag, flow);
  }
  /// Returns false if something that is awaited will not ring the doorbell.
  bool prepare_to_sleep() { return !interconnect_ || interconnect_->prepare_to_sleep(); }

  /// Where a team counts the rounds that it has completed, which this rank's farewell will report.
  std::uint64_t& rounds_of(const ChannelKey& team) { return attendance_[team]; }
  /// Throws `peer_lost` if a member has left the job before it completed that round.
  void require_members(const ChannelKey& team, std::uint64_t round) const;
  /// Throws if a rank has died, frozen or failed.
  void check_peers();
  /// The error for a rank whose process is gone. Any thread may ask.
  std::optional<Error> find_death() const;
  /// Throws if the launcher has ended this generation. Any thread may call it.
  HostChange check_job() const;
  /// Both tell the others that this rank takes no more steps.
  void leave(std::string_view circumstance);
  void leave_after(const Error& cause);

 private:
  std::optional<Farewell> find_failure() const;
  void say_farewell(Farewell farewell);
  bool shares_memory(std::span<const int> members) const;
  std::string_view name_between_hosts(Flow flow) const;

  bool uses_mpi_;
  int generation_;
  Topology topology_;
  /// ROUNDEL_TRANSPORT=shm makes one host of a machine, whatever ROUNDEL_HOST_ID says.
  bool has_several_hosts_;
  LauncherLine launcher_;
  Machine machine_;
  Doorbell& doorbell_;
  std::vector<std::vector<std::string>> verdicts_;
  std::unique_ptr<Interconnect> interconnect_;
  std::unique_ptr<Board> shm_board_;
  Attendance attendance_;
  bool has_seen_death_ = false;
};

}  // namespace roundel
