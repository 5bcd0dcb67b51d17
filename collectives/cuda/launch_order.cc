#include "collectives/cuda/launch_order.h"

#include "base/wire.h"

namespace roundel {

void LaunchOrder::Turn::postpone(std::uint64_t time) {
  if (time <= stamp_.first) return;
  order_.waiting_.erase(stamp_);
  stamp_.first = time;
  order_.waiting_.insert(stamp_);
  order_.clock_ = std::max(order_.clock_, time);
}

Task<std::unique_ptr<LaunchOrder::Turn>> LaunchOrder::take_turn(Communicator& comm) {
  auto turn = std::make_unique<Turn>(*this, comm.key());
  const auto time_in = [](std::string_view message) {
    return Reader(message).get<std::uint64_t>();
  };
  const Merge later = [time_in](std::string_view lower, std::string_view upper) {
    return std::string(std::ranges::max(lower, upper, {}, time_in));
  };
  std::string time = Writer().put(turn->time()).bytes();
  time = co_await merge_messages(comm, std::move(time), later);
  turn->postpone(time_in(time));
  co_await until([waiting = turn.get()] { return waiting->is_first(); });
  co_return turn;
}

}  // namespace roundel
