// How all ranks together start the verbs module, or find out that they cannot.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/settings.h"
#include "transports/bootstrap.h"
#include "transports/topology.h"

namespace roundel {

/// Whether any rank has an RDMA device, and none has seen its trial fail in an earlier runtime, as
/// each generation of an elastic job would again. It loads no library.
bool is_verbs_worth_trying(Bootstrap& bootstrap, const Topology& topology);

void remember_failed_verbs_trial();

struct Verbs {
  std::unique_ptr<Fabric> fabric;
  /// By rank. A host's ports may be on rails that do not reach each other.
  std::vector<bool> reaches;
};

/// Throws on all ranks if it fails on one. Either way, `verdicts` gets each rank's lines on its
/// ports.
Verbs start_verbs(Bootstrap& bootstrap, const Topology& topology, const Settings& settings,
                  Fabric& sideband, const Patience& patience,
                  std::vector<std::vector<std::string>>& verdicts);

}  // namespace roundel
