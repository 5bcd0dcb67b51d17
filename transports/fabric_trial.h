#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>

#include "base/clock.h"
#include "transports/fabric.h"

namespace roundel {

/// Exchanges bytes with a few peers at start-up, to test whether a fabric works and how fast it is.
class FabricTrial {
 public:
  /// The relation must be symmetric: each of the peers must list this rank.
  FabricTrial(Fabric& fabric, const std::set<int>& peers, int tag);

  /// Sends `bytes` to each peer and receives as many from each. If the deadline passes first, it
  /// returns a peer whose exchange is incomplete.
  std::optional<int> exchange(std::size_t bytes, const Deadline& deadline);

 private:
  std::map<int, std::unique_ptr<Stream>> streams_;
};

/// The ranks before and after `rank`. A small ring gives one rank or none.
std::set<int> neighbours_in_ring(std::span<const int> ring, int rank);

}  // namespace roundel
