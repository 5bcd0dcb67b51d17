#include "collectives/cuda/launch_order.h"

#include <cstring>

namespace roundel {

void LaunchOrder::Turn::postpone(std::uint64_t time) {
  if (time <= stamp_.first) return;
  order_.waiting_.erase(stamp_);
  stamp_.first = time;
  order_.waiting_.insert(stamp_);
  order_.clock_ = std::max(order_.clock_, time);
}

Task<std::unique_ptr<LaunchOrder::Turn>> LaunchOrder::take_turn(Forum& forum,
                                                                const ChannelKey& key) {
  auto turn = std::make_unique<Turn>(*this, key);
  std::uint64_t time = turn->time();
  std::memcpy(forum.outbox(), &time, sizeof time);
  co_await forum.step(sizeof time);
  for (int member = 0; member < forum.size(); ++member) {
    std::memcpy(&time, forum.message(member).data(), sizeof time);
    turn->postpone(time);
  }
  co_await until([waiting = turn.get()] { return waiting->is_first(); });
  co_return turn;
}

}  // namespace roundel
