// The fixed binary tree over which hosts reduce. Each node is a range of hosts, and its children
// are its two halves. If the size is odd, the lower half is the larger. Every algorithm adds in
// this tree's order, which is why they all give the same bits.
#pragma once

#include <algorithm>
#include <vector>

namespace roundel {

struct HostRange {
  int size() const { return end - first; }
  HostRange lower() const { return {first, first + ((size() + 1) / 2)}; }
  HostRange upper() const { return {lower().end, end}; }

  int first;
  int end;
};

/// One step of recursive doubling, as one host sees it. Two halves exchange their totals, after
/// which every host in both has the total of both.
struct TreeStep {
  bool is_lower() const { return own.first < other.first; }

  HostRange own;
  HostRange other;
  /// In the other half: the host to receive from, and the hosts (at most two) to send to.
  int from;
  std::vector<int> to;
};

/// A host's steps, from the leaves up. There are at most ceil(log2(hosts)).
inline std::vector<TreeStep> tree_steps_of(int host, int hosts) {
  std::vector<TreeStep> steps;
  for (HostRange range{0, hosts}; range.size() > 1; range = steps.back().own) {
    const bool is_lower = host < range.lower().end;
    const HostRange own = is_lower ? range.lower() : range.upper();
    const HostRange other = is_lower ? range.upper() : range.lower();
    const int opposite = other.first + (host - own.first);
    TreeStep step{own, other, std::min(opposite, other.end - 1), {}};
    // The last host of the smaller half also sends to the host that has no partner.
    const int end = host == own.end - 1 ? other.end : opposite + 1;
    for (int peer = opposite; peer < end; ++peer) step.to.push_back(peer);
    steps.push_back(std::move(step));
  }
  std::ranges::reverse(steps);
  return steps;
}

}  // namespace roundel
