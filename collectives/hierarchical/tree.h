// The one tree over which hosts combine what they have: any run of hosts is cut into two halves, of
// which the lower is the larger if they differ.
#pragma once

#include <algorithm>
#include <vector>

namespace roundel {

struct HostRun {
  int size() const { return end - first; }
  HostRun lower() const { return {first, first + ((size() + 1) / 2)}; }
  HostRun upper() const { return {lower().end, end}; }

  int first;
  int end;
};

/// Where two halves swap what each has combined so far. Every host of both then has all of it.
struct TreeStep {
  bool is_lower() const { return own.first < other.first; }

  HostRun own;
  HostRun other;
  /// Of the other half: the host to hear from, and the two at most to tell.
  int from;
  std::vector<int> to;
};

/// A host's meetings, from the leaves up. There are ceil(log2(hosts)) at most.
inline std::vector<TreeStep> tree_steps_of(int host, int hosts) {
  std::vector<TreeStep> meetings;
  for (HostRun run{0, hosts}; run.size() > 1; run = meetings.back().own) {
    const bool is_lower = host < run.lower().end;
    const HostRun own = is_lower ? run.lower() : run.upper();
    const HostRun other = is_lower ? run.upper() : run.lower();
    const int opposite = other.first + (host - own.first);
    TreeStep meeting{own, other, std::min(opposite, other.end - 1), {}};
    // The last of the smaller half also tells the host that has no opposite.
    const int end = host == own.end - 1 ? other.end : opposite + 1;
    for (int peer = opposite; peer < end; ++peer) meeting.to.push_back(peer);
    meetings.push_back(std::move(meeting));
  }
  std::ranges::reverse(meetings);
  return meetings;
}

}  // namespace roundel
