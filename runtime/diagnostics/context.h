#pragma once

#include <functional>
#include <string>

#include "base/log.h"
#include "base/settings/settings.h"
#include "control/health/health_monitor.h"

namespace roundel {

/// The parts of a rank that the diagnostics use.
struct DiagnosticsContext {
  const Settings& settings;
  const Log& log;
  const Topology& topology;
  const AgentClient& agent;
  const HealthMonitor& health;
  /// Null unless the job is networked.
  SideConnections* side_connections;
  std::function<std::string()> describe_stacks;
};

}  // namespace roundel
