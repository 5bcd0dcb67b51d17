#pragma once

#include <memory>
#include <string_view>

#include "base/log.h"
#include "base/settings.h"
#include "transports/verbs/startup.h"
#include "transports/waker.h"

namespace roundel {

/// What a team's streams to one peer are for.
enum class Flow : std::uint8_t { negotiation, inputs, results, flat };
inline constexpr int kFlows = 4;

/// Everything that does not go through shared memory. All ranks choose the same fabrics.
class Interconnect {
 public:
  Interconnect(Bootstrap& bootstrap, const Topology& topology, const Settings& settings,
               Fabric& tcp, Doorbell& doorbell, const Log& log, const Patience& patience);

  /// "mpi", "tcp" or "verbs".
  std::string_view name_for(Flow flow) const;
  /// For each rank, why its RDMA ports were chosen or rejected.
  const std::vector<std::vector<std::string>>& verdicts() const { return verdicts_; }
  /// The speeds that the choice of a fabric went by. Empty if there was none to make.
  const std::string& measured_speeds() const { return measured_speeds_; }

  std::unique_ptr<Stream> connect(int peer, int team_tag, Flow flow);
  /// Has the doorbell rung for what streams wait for. Returns false if some must be polled.
  bool prepare_to_sleep();

 private:
  void choose_fastest(Bootstrap& bootstrap, const Topology& topology, const Log& log,
                      const Patience& patience);
  Fabric* fabric_for(Flow flow) const;

  Fabric& tcp_;
  Verbs verbs_;
  std::unique_ptr<Fabric> mpi_;
  Fabric* data_ = &tcp_;
  std::vector<std::vector<std::string>> verdicts_;
  std::string measured_speeds_;
  Waker waker_;
  std::vector<pollfd> watched_;
};

}  // namespace roundel
