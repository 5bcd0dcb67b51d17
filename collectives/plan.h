#pragma once

#include <cstdint>
#include <vector>

#include "collectives/findings.h"
#include "collectives/kernels/int8_format.h"
#include "collectives/kernels/kernels.h"
#include "collectives/sequence.h"

namespace roundel {

/// Every collective is one of these four. A broadcast is an allgather in which one member has
/// something to say; a gather, scatter or send is an alltoall in which most lanes are empty.
enum class Pattern : std::uint8_t {
  allreduce,      ///< Sends one sequence and receives one.
  reducescatter,  ///< Sends one to each member and receives one.
  allgather,      ///< Sends one and receives one from each member.
  alltoall,       ///< Sends one to each member and receives one from each.
};

/// One rank's part in moving fused tensors of one type. It does not say where they live, or how
/// they travel.
struct Plan {
  /// Empties it, but keeps its memory.
  void reset(Pattern new_pattern, int members, DType scalar, DType wire) {
    pattern = new_pattern;
    sends.resize(pattern == Pattern::reducescatter || pattern == Pattern::alltoall ? members : 1);
    receives.resize(reduces() ? 1 : members);
    for (Sequence& sequence : sends) sequence.reset(scalar, wire);
    for (Sequence& sequence : receives) sequence.reset(scalar, wire);
    reduction = {.ranks = members};
    absent.clear();
    longest = 0;
    findings = nullptr;
    seats = {};
    compression = Compression::none;
    feedback.clear();
  }
  /// Has the CPU's algorithms look for NaNs and Infs.
  void report_to(Findings& found) {
    findings = &found;
    for (Sequence& sequence : sends) sequence.report_to(found);
  }

  bool reduces() const { return pattern <= Pattern::reducescatter; }
  const Sequence& sent_to(int member) const { return sends[sends.size() == 1 ? 0 : member]; }
  DType scalar() const { return sends[0].scalar(); }
  DType wire() const { return sends[0].wire(); }
  std::int64_t bytes(std::int64_t count) const { return sends[0].bytes(count); }

  Pattern pattern = Pattern::allreduce;
  std::vector<Sequence> sends;
  std::vector<Sequence> receives;
  Reduction reduction;
  /// Members that have joined, in ascending order. They add nothing to a reduction.
  std::vector<int> absent;
  /// The longest sequence that any member sends. It is the same on all of them.
  std::int64_t longest = 0;
  /// Null unless the reduction is checked for being finite.
  Findings* findings = nullptr;
  /// If this is a larger plan's stage within a host: that plan's member in each seat.
  std::span<const int> seats;
  /// What an allreduce of float32 does between hosts, where a narrower wire type cannot say it.
  Compression compression = Compression::none;
  /// With that, one for each piece that it sends.
  std::vector<Feedback> feedback;
};

}  // namespace roundel
