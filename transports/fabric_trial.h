#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>

#include "base/clock.h"
#include "transports/fabric.h"

namespace roundel {

/// Trades bytes with a few peers at start-up, to see whether a fabric works and how fast it is.
class FabricTrial {
 public:
  /// Each of the peers must have this rank among its own.
  FabricTrial(Fabric& fabric, const std::set<int>& peers, int tag);

  /// Sends that many bytes to each peer, and takes as many from each. Returns a peer with which
  /// that is unfinished when patience runs out.
  std::optional<int> exchange(std::size_t bytes, const Deadline& deadline);

 private:
  std::map<int, std::unique_ptr<Stream>> streams_;
};

/// The ranks before and after `rank`, which may be one or none.
std::set<int> neighbours_in_ring(std::span<const int> ring, int rank);

}  // namespace roundel
