#include "collectives/algorithms.h"
#include "collectives/windows.h"

namespace roundel {
namespace {

/// What a rank sends to itself skips the outbox, and is not copied at all if it is in place.
void keep(const Sequence& from, const Sequence& to, std::int64_t start, std::int64_t count,
          std::byte* scratch) {
  to.for_each(start, count, [&](const Piece& piece, std::int64_t at, std::int64_t length) {
    if (std::byte* direct = to.address(piece, at)) {
      from.read(at, length, direct);
    } else if (piece.data != nullptr) {
      to.write(at, length, view_of(from, at, length, scratch));
    }
  });
}

}  // namespace

Task<> allgather(Channel& channel, const Plan& plan) {
  const Sequence& own = plan.sends[0];
  const std::int64_t window = window_size(channel, plan, 1, plan.longest);
  for (std::int64_t start = 0; start < plan.longest; start += window) {
    const std::int64_t count = own.available(start, window);
    keep(own, plan.receives[channel.rank()], start, count, channel.outbox());
    if (channel.size() == 1) continue;
    own.read(start, count, channel.outbox());
    co_await channel.step(plan.bytes(count));
    for (int member = 0; member < channel.size(); ++member) {
      if (member == channel.rank()) continue;
      const Sequence& part = plan.receives[member];
      part.write(start, part.available(start, window), channel.parcel(member).common.data());
    }
  }
}

Task<> alltoall(Channel& channel, const Plan& plan) {
  Lanes lanes(channel, plan);
  for (std::int64_t start = 0; start < plan.longest; start += lanes.window()) {
    co_await lanes.step(start);
    for (int member = 0; member < channel.size(); ++member) {
      const Sequence& part = plan.receives[member];
      const std::int64_t count = part.available(start, lanes.window());
      if (member == channel.rank()) {
        keep(plan.sends[member], part, start, count, channel.outbox());
      } else {
        part.write(start, count, channel.parcel(member).lane);
      }
    }
  }
}

}  // namespace roundel
