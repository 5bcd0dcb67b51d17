#pragma once

#include <memory>
#include <string_view>

#include "base/log.h"
#include "transports/tcp/tcp_network.h"
#include "transports/waker.h"

namespace roundel {

/// What a team's streams to one peer are for.
enum class Flow : std::uint8_t { negotiation, inputs, results, flat };
inline constexpr int kFlows = 4;

/// Everything that does not go through shared memory. All ranks choose the same fabrics.
class Interconnect {
 public:
  Interconnect(Bootstrap& bootstrap, const Topology& topology, const Settings& settings,
               Doorbell& doorbell, const Log& log, const Patience& patience,
               std::vector<std::vector<std::string>>& verdicts);

  /// "mpi", "tcp" or "verbs".
  std::string_view name_for(Flow flow) const;
  std::unique_ptr<Stream> connect(int peer, int team_tag, Flow flow);
  /// See `Bootstrap::needs_watch`.
  bool is_watched() const { return is_watched_; }
  Watch& watch() { return tcp_.watch(); }
  SideLines& side_lines() { return tcp_.side_lines(); }
  /// Has the doorbell rung for what streams wait for. Returns false if some must be polled.
  bool prepare_to_sleep();

 private:
  Fabric& fabric_for(Flow flow);

  TcpNetwork tcp_;
  bool is_watched_;
  std::unique_ptr<Fabric> verbs_;
  std::unique_ptr<Fabric> mpi_;
  Fabric* data_ = &tcp_.fabric();
  Waker waker_;
  std::vector<pollfd> watched_;
};

}  // namespace roundel
