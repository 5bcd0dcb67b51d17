#pragma once

#include <string>
#include <vector>

#include "collectives/hierarchical/tree.h"
#include "collectives/messages.h"
#include "transports/fabric.h"

namespace roundel {

/// The first member of each host, which speaks for it in meetings up the tree of hosts.
class Leaders {
 public:
  explicit Leaders(Communicator& comm);

  /// Gives every member the merger of all hosts' messages. Only a leader's `message` counts.
  Task<std::string> merge_all(std::string message, const Merge& merge);
  /// Between such steps: whether a leader that this one hears from has begun the next.
  bool has_anyone_begun();

 private:
  Stream& leader_of(int host);
  /// Returns what the other half has to say.
  Task<std::string> attend(const TreeStep& meeting, std::string_view message);

  Communicator& comm_;
  /// Empty unless this rank leads its host.
  std::vector<TreeStep> meetings_;
};

}  // namespace roundel
