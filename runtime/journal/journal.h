#pragma once

#include <span>

#include "base/log.h"
#include "base/settings.h"
#include "collectives/group.h"
#include "collectives/plan.h"
#include "runtime/match.h"
#include "transports/transport.h"

namespace roundel {

/// Observes a rank's operations, for the flight recorder, the timeline and the counters.
class Journal {
 public:
  Journal(const Settings& /*settings*/, const Log& /*log*/, Transport& /*transport*/) {}

  /// A batch of ready operations begins to move, by the first of its plans.
  void begin_transfer(const Group& /*group*/, std::span<const Match> /*batch*/,
                      std::span<const Plan> /*plans*/) {}
  /// It is complete, or on the GPU's stream.
  void end_transfer(const Group& /*group*/, std::span<const Match> /*batch*/) {}
  /// The job has failed. Returns a sentence on where the record is, or nothing.
  std::string note_failure(const Error& /*error*/) { return ""; }
};

}  // namespace roundel
