// Allgather and alltoall over a channel: the collectives that copy data and reduce nothing.
#include <array>

#include "collectives/kernels/streaming.h"
#include "collectives/local/algorithms.h"
#include "collectives/local/windows.h"

namespace roundel {
namespace {

/// An output this large is evicted from a core's cache before it is read, so it is written with
/// non-temporal stores.
constexpr std::int64_t kMinStreamedBytes = 8 << 20;
/// For a smaller piece, those stores do not repay the fence that must follow them.
constexpr std::int64_t kMinStreamedPiece = 16 << 10;

/// Writes a plan's outputs.
class Outputs {
 public:
  Outputs(const Plan& plan, int self) : plan_(plan), self_(self) {
    std::int64_t total = 0;
    for (const Sequence& part : plan.receives) total += part.size();
    streams_ = plan.bytes(total) >= kMinStreamedBytes;
  }

  /// Copies what this rank sends to itself. That bypasses the outbox, and is skipped if in place.
  void copy_own(std::int64_t start, std::int64_t limit) const {
    const Sequence& from = plan_.sent_to(self_);
    const Sequence& to = plan_.receives[self_];
    to.for_each(start, limit, [&](const Piece& piece, std::int64_t at, std::int64_t count) {
      std::byte* target = to.address(piece, at);
      if (target == nullptr) return copy_own_in_blocks(at, count);
      const std::byte* source = should_stream(count) ? from.address(at, count) : nullptr;
      if (source == nullptr) return from.read(at, count, target);
      if (source != target) copy_past_cache(target, source, plan_.bytes(count), nullptr);
    });
  }

  /// Copies a window that came from another member. `source` is what this rank sends to that
  /// member.
  void copy_from(int member, std::int64_t start, std::int64_t limit,
                 const std::byte* window) const {
    const Sequence& to = plan_.receives[member];
    const Sequence& source = plan_.sent_to(member);
    to.for_each(start, limit, [&](const Piece& piece, std::int64_t at, std::int64_t count) {
      const std::byte* from = window + plan_.bytes(at - start);
      std::byte* target = should_stream(count) ? to.address(piece, at) : nullptr;
      // In place, the target has just been sent, so it is in the cache already.
      if (target == nullptr || target == source.address(at, count))
        return to.write(at, count, from);
      copy_past_cache(target, from, plan_.bytes(count), source.address(at + limit, count));
    });
  }

 private:
  bool should_stream(std::int64_t count) const {
    return streams_ && plan_.bytes(count) >= kMinStreamedPiece;
  }

  /// For an output that is strided, or that this rank does not have.
  void copy_own_in_blocks(std::int64_t start, std::int64_t count) const {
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

void copy_from_parts(Channel& channel, const Plan& plan, Sources parts) {
  Outputs(plan, channel.rank()).copy_own(0, plan.longest);
  for (int member = 0; member < channel.size(); ++member) {
    if (member != channel.rank()) plan.receives[member].write(0, plan.longest, parts[member]);
  }
}

// Here and in alltoall, a rank copies its own window after posting, while the others catch up.
Task<> allgather(Channel& channel, const Plan& plan) {
  const Outputs outputs(plan, channel.rank());
  if (channel.size() == 1) co_return outputs.copy_own(0, plan.longest);
  const Sequence& own = plan.sends[0];
  const std::int64_t window = copy_window_size(channel, plan, 1);
  for (std::int64_t start = 0; start < plan.longest; start += window) {
    const std::int64_t count = own.available(start, window);
    own.read(start, count, channel.outbox());
    auto arrival = channel.step(plan.bytes(count));
    outputs.copy_own(start, window);
    co_await arrival;
    for (int member = 0; member < channel.size(); ++member) {
      if (member == channel.rank()) continue;
      outputs.copy_from(member, start, window, channel.peer_message(member).common.data());
    }
  }
}

Task<> alltoall(Channel& channel, const Plan& plan) {
  const Outputs outputs(plan, channel.rank());
  Lanes lanes(channel, plan);
  for (std::int64_t start = 0; start < plan.longest; start += lanes.window()) {
    auto arrival = lanes.step(start);
    outputs.copy_own(start, lanes.window());
    co_await arrival;
    for (int member = 0; member < channel.size(); ++member) {
      if (member == channel.rank()) continue;
      outputs.copy_from(member, start, lanes.window(), channel.peer_message(member).lane);
    }
  }
}

}  // namespace roundel
