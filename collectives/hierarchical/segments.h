// Which host owns which part of a slice in recursive halving, for any number of hosts.
//
// Each of the n hosts of a range owns one n-th of the slice: its *segment*. When two ranges merge,
// their hosts are interleaved, starting with the lower range. That range has at most one host more,
// so every new segment lies within the same host's old one. A host therefore exchanges data only
// with its two neighbours in the interleaved order.
#pragma once

#include <cstdint>
#include <vector>

#include "base/layout.h"
#include "collectives/hierarchical/tree.h"

namespace roundel {

/// Positions in a slice.
struct Interval {
  std::int64_t size() const { return end - first; }
  Interval operator&(const Interval& other) const {
    const std::int64_t later = std::max(first, other.first);
    return {later, std::max(later, std::min(end, other.end))};
  }

  std::int64_t first;
  std::int64_t end;
};

/// Segment number `index` of the `hosts` segments of a slice.
struct Segment {
  /// Its positions in a slice of `count` scalars, which is cut only at multiples of `grain`.
  Interval of(std::int64_t count, std::int64_t grain) const {
    const std::int64_t grains = ceil_div(count, grain);
    const auto cut = [&](int at) { return std::min(count, at * grains / hosts * grain); };
    return {cut(index), cut(index + 1)};
  }

  int index;
  int hosts;
};

/// A host's segment before and after two ranges merge.
struct HostSegments {
  int host;
  Segment before;
  Segment after;
};

/// One level of the tree, as one host sees it.
struct HalvingStep {
  TreeStep tree_step;
  HostSegments self;
  /// One or two hosts of the other range.
  std::vector<HostSegments> neighbours;
};

/// The host that owns segment `index` among a range of hosts.
inline int owner_of_segment(HostRange range, int index) {
  for (; range.size() > 1; index /= 2) range = index % 2 == 0 ? range.lower() : range.upper();
  return range.first;
}

/// A host's steps, from the leaves up.
inline std::vector<HalvingStep> halving_steps_of(int host, int hosts) {
  std::vector<HalvingStep> levels;
  Segment before{0, 1};
  for (const TreeStep& tree_step : tree_steps_of(host, hosts)) {
    const Segment after{(2 * before.index) + (tree_step.is_lower() ? 0 : 1),
                        tree_step.own.size() + tree_step.other.size()};
    HalvingStep& level = levels.emplace_back(HalvingStep{tree_step, {host, before, after}, {}});
    for (const int index : {after.index - 1, after.index + 1}) {
      if (index < 0 || index == after.hosts) continue;
      // If the ranges are equally large, their boundaries coincide and hosts exchange in pairs.
      if (after.hosts % 2 == 0 && index / 2 != before.index) continue;
      level.neighbours.push_back({owner_of_segment(tree_step.other, index / 2),
                                  {index / 2, tree_step.other.size()},
                                  {index, after.hosts}});
    }
    before = after;
  }
  return levels;
}

}  // namespace roundel
