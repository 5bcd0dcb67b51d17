// How a rank that waits for another learns where that one's program is.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/clock.h"
#include "control/health/status_store.h"
#include "control/topology/topology.h"

namespace roundel {

/// Asks the first few of `ranks` for their stacks. It never waits.
class StackRequest {
 public:
  StackRequest(StatusStore& status_store, std::span<const int> ranks);

  /// Whether all have answered, or have had the time to.
  bool is_over() const;
  /// Lines to append to a message. Nothing for a rank that has no stacks to show.
  std::string describe(const Topology& topology) const;

 private:
  StatusStore& status_store_;
  Clock::time_point deadline_;
  /// By rank: what its note was before this request.
  std::map<int, std::string> old_notes_;
};

/// Answers those requests, on a thread that does not depend on the program.
class StackResponder {
 public:
  StackResponder(StatusStore& status_store, const Topology& topology,
                 std::function<std::string()> describe);

  void answer_requests();
  /// This rank's stacks, cut to a length that suits a message.
  std::string own_stacks() const;

 private:
  StatusStore& status_store_;
  int rank_;
  std::function<std::string()> describe_;
  std::uint64_t edition_ = 0;
  /// The last request from each rank.
  std::vector<std::string> requests_;
};

}  // namespace roundel
