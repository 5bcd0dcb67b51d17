#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <utility>

#include "base/task.h"
#include "collectives/communicator.h"

namespace roundel {

/// Puts the launches of all process sets into one order that every rank follows. Without it,
/// {0,1}, {1,2} and {0,2} could each wait on a stream for the next, in a circle.
///
/// This is Skeen's algorithm. Members propose their logical clocks and adopt the highest. A launch
/// goes ahead when no other, agreed or only proposed, has an earlier stamp. Non-members take no
/// part.
class LaunchOrder {
 public:
  class Turn;

  /// The turn lasts until it is destroyed.
  Task<std::unique_ptr<Turn>> take_turn(Communicator& group);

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
