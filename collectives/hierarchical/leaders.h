// An allreduce of short messages among the hosts' leaders, by recursive doubling. Negotiation and
// the hierarchical control channel are built on it.
#pragma once

#include <string>
#include <vector>

#include "collectives/hierarchical/tree.h"
#include "collectives/messages.h"
#include "transports/fabric.h"

namespace roundel {

/// Every member has one, but only a leader (local rank 0) talks to other hosts.
class Leaders {
 public:
  explicit Leaders(Communicator& comm);

  /// Returns the merge of all hosts' messages on every member. Only a leader's `message` is used.
  Task<std::string> merge_all(std::string message, const Merge& merge);
  /// Between calls: whether a leader that sends to this one has begun the next call.
  bool anyone_posted();

 private:
  Stream& leader_of(int host);
  /// Sends `message` to the other half of the tree step, and returns that half's message.
  Task<std::string> exchange(const TreeStep& step, std::string_view message);

  Communicator& comm_;
  /// Empty unless this rank leads its host.
  std::vector<TreeStep> steps_;
};

}  // namespace roundel
