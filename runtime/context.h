#pragma once

#include "base/log.h"
#include "base/settings.h"
#include "collectives/cuda/gpu.h"
#include "collectives/selector.h"
#include "runtime/journal/journal.h"
#include "runtime/registry.h"
#include "transports/liveness/health_monitor.h"
#include "transports/transport.h"

namespace roundel {

/// The parts of a rank that all of its process sets share.
struct Context {
  const Settings& settings;
  const Log& log;
  const Selector& selector;
  const AgentClient& agent;
  HealthMonitor& health;
  Transport& transport;
  Gpu& gpu;
  Registry& registry;
  Journal& journal;
};

}  // namespace roundel
