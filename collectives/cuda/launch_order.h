// Puts the GPU launches of all process sets into one order that every rank follows. Without it, the
// sets {0,1}, {1,2} and {0,2} could each be queued behind the next on some rank, and deadlock.
//
// This is Skeen's total-order multicast. Each member proposes a timestamp from its logical clock,
// and all adopt the highest. A launch proceeds once no other launch on its rank has an earlier
// timestamp, whether agreed or only proposed. Ranks outside the set take no part.
#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <utility>

#include "base/task.h"
#include "collectives/communicator.h"

namespace roundel {

class LaunchOrder {
 public:
  class Turn;

  /// Waits until this launch is the earliest. Later launches wait until the `Turn` is destroyed.
  Task<std::unique_ptr<Turn>> take_turn(Communicator& comm);

 private:
  using Stamp = std::pair<std::uint64_t, const ChannelKey*>;
  struct Earlier {
    bool operator()(const Stamp& a, const Stamp& b) const {
      return a.first != b.first ? a.first < b.first : *a.second < *b.second;
    }
  };

  std::uint64_t clock_ = 0;
  std::set<Stamp, Earlier> waiting_;
};

class LaunchOrder::Turn {
 public:
  Turn(LaunchOrder& order, const ChannelKey& key) : order_(order), stamp_(++order.clock_, &key) {
    order_.waiting_.insert(stamp_);
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() { order_.waiting_.erase(stamp_); }

  std::uint64_t time() const { return stamp_.first; }
  bool is_first() const { return *order_.waiting_.begin() == stamp_; }
  void postpone(std::uint64_t time);

 private:
  LaunchOrder& order_;
  Stamp stamp_;
};

}  // namespace roundel
