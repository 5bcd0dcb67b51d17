// The part of verbs that is in the core: whether to load the module, and whether it works.
#pragma once

#include <memory>

#include "transports/bootstrap.h"
#include "transports/fabric.h"
#include "transports/topology.h"

namespace roundel {

/// The job's RDMA hardware, as the kernels show it, whether or not the verbs module is built.
struct RdmaCensus {
  bool any_has_device = false;
  bool all_have_active_port = false;
};

RdmaCensus take_rdma_census(Bootstrap& bootstrap, const Topology& topology);

/// Opens a port on every rank and tries it out. If any rank cannot, all throw the same error.
std::unique_ptr<Fabric> start_verbs(Bootstrap& bootstrap, const Topology& topology,
                                    const Settings& settings, Fabric& sideband,
                                    const Patience& patience,
                                    std::vector<std::vector<std::string>>& verdicts);

}  // namespace roundel
