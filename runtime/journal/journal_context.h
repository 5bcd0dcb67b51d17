#pragma once

#include <functional>
#include <string>

#include "base/log.h"
#include "base/settings.h"
#include "transports/liveness/health_monitor.h"

namespace roundel {

/// What the journal needs of the rank around it.
struct JournalContext {
  const Settings& settings;
  const Log& log;
  const Topology& topology;
  const AgentClient& agent;
  const HealthMonitor& health;
  /// Null unless the job is networked.
  SideLines* side_lines;
  std::function<std::string()> describe_stacks;
};

}  // namespace roundel
