#include <array>

#include "collectives/kernels/streaming.h"
#include "collectives/local/algorithms.h"
#include "collectives/local/windows.h"

namespace roundel {
namespace {

/// An output of this size has left a core's share of the cache by the time it is read.
constexpr std::int64_t kLeastStreamedBytes = 8 << 20;
/// The same for a piece of it: a shorter one does not repay the fence that ends its copy.
constexpr std::int64_t kLeastStreamedPiece = 16 << 10;

/// Writes a plan's outputs.
class Outputs {
 public:
  Outputs(const Plan& plan, int self) : plan_(plan), self_(self) {
    std::int64_t total = 0;
    for (const Sequence& part : plan.receives) total += part.size();
    streams_ = plan.bytes(total) >= kLeastStreamedBytes;
  }

  /// What a rank sends to itself skips the outbox, and is not copied at all if it is in place.
  void keep(std::int64_t start, std::int64_t limit) const {
    const Sequence& from = plan_.sent_to(self_);
    const Sequence& to = plan_.receives[self_];
    to.for_each(start, limit, [&](const Piece& piece, std::int64_t at, std::int64_t count) {
      std::byte* target = to.address(piece, at);
      if (target == nullptr) return keep_in_blocks(at, count);
      const std::byte* source = should_stream(count) ? from.address(at, count) : nullptr;
      if (source == nullptr) return from.read(at, count, target);
      if (source != target) copy_past_cache(target, source, plan_.bytes(count), nullptr);
    });
  }

  /// Takes a window from another member. `source` is what this rank sends it.
  void take(int member, std::int64_t start, std::int64_t limit, const std::byte* window) const {
    const Sequence& to = plan_.receives[member];
    const Sequence& source = plan_.sent_to(member);
    to.for_each(start, limit, [&](const Piece& piece, std::int64_t at, std::int64_t count) {
      const std::byte* from = window + plan_.bytes(at - start);
      std::byte* target = should_stream(count) ? to.address(piece, at) : nullptr;
      // What has just been sent from the same place is in the cache already.
      if (target == nullptr || target == source.address(at, count))
        return to.write(at, count, from);
      copy_past_cache(target, from, plan_.bytes(count), source.address(at + limit, count));
    });
  }

 private:
  bool should_stream(std::int64_t count) const {
    return streams_ && plan_.bytes(count) >= kLeastStreamedPiece;
  }

  /// For an output that is strided, or that this rank does not have.
  void keep_in_blocks(std::int64_t start, std::int64_t count) const {
    alignas(64) std::array<std::byte, 4096> block;
    const std::int64_t size = std::ssize(block) / plan_.bytes(1);
    for (std::int64_t at = start; at < start + count; at += size) {
      const std::int64_t length = std::min(size, start + count - at);
      plan_.receives[self_].write(at, length,
                                  view_of(plan_.sent_to(self_), at, length, block.data()));
    }
  }

  const Plan& plan_;
  int self_;
  bool streams_;
};

}  // namespace

void move_from_parts(Channel& channel, const Plan& plan, Sources parts) {
  Outputs(plan, channel.rank()).keep(0, plan.longest);
  for (int member = 0; member < channel.size(); ++member) {
    if (member != channel.rank()) plan.receives[member].write(0, plan.longest, parts[member]);
  }
}

// In both, a rank keeps its own window after it has posted, while the others catch up.
Task<> allgather(Channel& channel, const Plan& plan) {
  const Outputs outputs(plan, channel.rank());
  if (channel.size() == 1) co_return outputs.keep(0, plan.longest);
  const Sequence& own = plan.sends[0];
  const std::int64_t window = moving_window_size(channel, plan, 1);
  for (std::int64_t start = 0; start < plan.longest; start += window) {
    const std::int64_t count = own.available(start, window);
    own.read(start, count, channel.outbox());
    auto arrival = channel.step(plan.bytes(count));
    outputs.keep(start, window);
    co_await arrival;
    for (int member = 0; member < channel.size(); ++member) {
      if (member == channel.rank()) continue;
      outputs.take(member, start, window, channel.parcel(member).common.data());
    }
  }
}

Task<> alltoall(Channel& channel, const Plan& plan) {
  const Outputs outputs(plan, channel.rank());
  Lanes lanes(channel, plan);
  for (std::int64_t start = 0; start < plan.longest; start += lanes.window()) {
    auto arrival = lanes.step(start);
    outputs.keep(start, lanes.window());
    co_await arrival;
    for (int member = 0; member < channel.size(); ++member) {
      if (member == channel.rank()) continue;
      outputs.take(member, start, lanes.window(), channel.parcel(member).lane);
    }
  }
}

}  // namespace roundel
