// Who owns what in recursive halving, for any number of hosts.
//
// The n hosts of a run each own one n-th of a slice. Where two runs meet, their hosts line up in
// turns, the lower run first. As that run is at most one longer, every new stake lies within the
// old one, and a host only ever trades with its two neighbours in the line.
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

/// A host's place in the line of a run.
struct Segment {
  /// What it owns of `count` scalars, which are cut only at multiples of `grain`.
  Interval of(std::int64_t count, std::int64_t grain) const {
    const std::int64_t grains = ceil_div(count, grain);
    const auto cut = [&](int at) { return std::min(count, at * grains / hosts * grain); };
    return {cut(place), cut(place + 1)};
  }

  int place;
  int hosts;
};

/// A host's stakes in its own run, and in both runs together.
struct Trader {
  int host;
  Segment before;
  Segment after;
};

/// One level of the tree, as one host sees it.
struct Trade {
  TreeStep meeting;
  Trader self;
  /// One or two, of the other run.
  std::vector<Trader> neighbours;
};

inline int host_in_line(HostRun run, int place) {
  for (; run.size() > 1; place /= 2) run = place % 2 == 0 ? run.lower() : run.upper();
  return run.first;
}

/// From the leaves up.
inline std::vector<Trade> trades_of(int host, int hosts) {
  std::vector<Trade> trades;
  Segment before{0, 1};
  for (const TreeStep& meeting : tree_steps_of(host, hosts)) {
    const Segment after{(2 * before.place) + (meeting.is_lower() ? 0 : 1),
                        meeting.own.size() + meeting.other.size()};
    Trade& trade = trades.emplace_back(Trade{meeting, {host, before, after}, {}});
    for (const int place : {after.place - 1, after.place + 1}) {
      if (place < 0 || place == after.hosts) continue;
      // Between equal runs the cuts coincide, so hosts trade in pairs.
      if (after.hosts % 2 == 0 && place / 2 != before.place) continue;
      trade.neighbours.push_back({host_in_line(meeting.other, place / 2),
                                  {place / 2, meeting.other.size()},
                                  {place, after.hosts}});
    }
    before = after;
  }
  return trades;
}

}  // namespace roundel
