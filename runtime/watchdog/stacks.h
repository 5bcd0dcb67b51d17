// Lets a waiting rank fetch the stack traces of the ranks that it waits for.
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

  /// Whether all ranks have answered, or the deadline has passed.
  bool is_over() const;
  /// Lines to append to a message. A rank that sent no stacks is left out.
  std::string describe(const Topology& topology) const;

 private:
  StatusStore& status_store_;
  Clock::time_point deadline_;
  /// Each rank's entry before this request, so that a new answer can be recognized.
  std::map<int, std::string> old_entries_;
};

/// Answers `StackRequest`s. It runs on the debug server's thread, so it works while the program is
/// stuck.
class StackResponder {
 public:
  StackResponder(StatusStore& status_store, const Topology& topology,
                 std::function<std::string()> describe);

  void answer_requests();
  /// This rank's stacks, truncated to fit in a message.
  std::string own_stacks() const;

 private:
  StatusStore& status_store_;
  int rank_;
  std::function<std::string()> describe_;
  std::uint64_t version_ = 0;
  /// The last request from each rank.
  std::vector<std::string> requests_;
};

}  // namespace roundel
