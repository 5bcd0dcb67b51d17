// Allreduce and reducescatter over a channel.
#include <array>
#include <memory_resource>

#include "collectives/local/algorithms.h"
#include "collectives/local/windows.h"
#include "collectives/nan_report.h"

namespace roundel {
namespace {

/// Reduces the windows that arrived in a step into the plan's output. This rank's own input is read
/// from its tensors, because the copy in its outbox has moved to the readers' caches.
class WindowReducer {
 public:
  WindowReducer(Channel& channel, const Plan& plan) : channel_(channel), plan_(plan) {
    inputs_.reserve(channel.size());
    sources_.reserve(channel.size());
  }

  /// The other members' inputs are the common parts of their outboxes.
  void from_commons(std::int64_t start, std::int64_t count) {
    collect([&](int member) { return channel_.peer_message(member).common.data(); });
    run(start, count, plan_.sends[0], channel_.outbox(), nullptr);
  }

  void from_parts(Sources parts) {
    const Sequence& own = plan_.sent_to(channel_.rank());
    collect([&](int member) { return parts[member]; });
    run(0, own.size(), own, channel_.outbox(), nullptr);
  }

  /// The others' inputs are in their lanes. `scratch` has room for a lane. The result also goes to
  /// `copy`, unless that is null.
  void from_lanes(const Sequence& own, std::int64_t start, std::int64_t count, std::byte* scratch,
                  std::byte* copy) {
    collect([&](int member) { return channel_.peer_message(member).lane; });
    run(start, count, own, scratch, copy);
  }

 private:
  struct Input {
    int member;
    const std::byte* data;
  };

  template <class Locate>
  void collect(Locate locate) {
    inputs_.clear();
    for (int member = 0; member < channel_.size(); ++member) {
      if (index_of(plan_.absent, member) < 0) inputs_.push_back({member, locate(member)});
    }
  }

  void run(std::int64_t start, std::int64_t count, const Sequence& own, std::byte* scratch,
           std::byte* copy) {
    const Sequence& output = plan_.receives[0];
    output.for_each(start, count, [&](const Piece& piece, std::int64_t at, std::int64_t length) {
      const std::int64_t skip = plan_.bytes(at - start);
      sources_.clear();
      for (const auto [member, data] : inputs_) {
        const bool is_local = member == channel_.rank();
        sources_.push_back(is_local ? view_of(own, at, length, scratch) : data + skip);
      }
      std::byte* direct = output.address(piece, at);
      std::byte* out = direct != nullptr ? direct : scratch;
      std::byte* also = copy != nullptr ? copy + skip : nullptr;
      if (plan_.nan_report == nullptr) {
        reduce(plan_.wire(), plan_.reduction, sources_, length, out, also);
      } else {
        reduce_checked({&own, at, length}, out, also);
      }
      if (direct == nullptr) output.write(at, length, scratch);
    });
  }

  /// The inputs are inspected only if a result is not finite.
  void reduce_checked(const SequenceRange& positions, std::byte* out, std::byte* copy) {
    const std::int64_t done =
        reduce_while_finite(plan_.wire(), plan_.reduction, sources_, positions.count, out, copy);
    if (done == positions.count) return;
    const SequenceRange rest{positions.sequence, positions.start + done, positions.count - done};
    const std::int64_t skip = plan_.bytes(done);
    const bool is_stage = !plan_.parent_members.empty();
    for (std::size_t index = 0; index < sources_.size(); ++index) {
      const int member = inputs_[index].member;
      sources_[index] += skip;
      inspect_input(plan_, rest, sources_[index], is_stage ? plan_.parent_members[member] : member);
    }
    reduce(plan_.wire(), plan_.reduction, sources_, rest.count, out + skip,
           copy != nullptr ? copy + skip : nullptr);
    if (!is_stage) inspect_result(plan_, rest, out + skip);
  }

  Channel& channel_;
  const Plan& plan_;
  // Heap allocation would be a noticeable part of a small allreduce.
  std::array<std::byte, 256> local_;
  std::pmr::monotonic_buffer_resource arena_{local_.data(), local_.size()};
  std::pmr::vector<Input> inputs_{&arena_};
  std::pmr::vector<const std::byte*> sources_{&arena_};
};

}  // namespace

void reduce_from_parts(Channel& channel, const Plan& plan, Sources parts) {
  WindowReducer(channel, plan).from_parts(parts);
}

Task<> allreduce_one_shot(Channel& channel, const Plan& plan) {
  WindowReducer reducer(channel, plan);
  const std::int64_t window = window_size(channel, plan, 1, plan.longest);
  for (std::int64_t start = 0; start < plan.longest; start += window) {
    const std::int64_t count = plan.sends[0].available(start, window);
    plan.sends[0].read(start, count, channel.outbox());
    co_await channel.step(plan.bytes(count));
    reducer.from_commons(start, count);
  }
}

// Each step carries the reduced previous window in its common part (the allgather), and the inputs
// of the next window in its lanes (the reducescatter). So the two phases share their steps.
Task<> allreduce_two_shot(Channel& channel, const Plan& plan) {
  WindowReducer reducer(channel, plan);
  const Sequence& input = plan.sends[0];
  const int members = channel.size();
  const int self = channel.rank();
  const std::int64_t share = round_up(ceil_div(plan.longest, members), scalars_per_line(plan));
  const std::int64_t window = window_size(channel, plan, members + 1, share);
  const std::int64_t lane = plan.bytes(window);
  const auto start_of = [&](int member, std::int64_t done) { return (member * share) + done; };
  const auto count_of = [&](int member, std::int64_t done) {
    return input.available(start_of(member, done), std::min(window, share - done));
  };

  for (std::int64_t done = 0; done < share + window; done += window) {
    const bool has_result = done > 0;
    const bool has_inputs = done < share;
    std::byte* lanes = channel.outbox() + (has_result ? lane : 0);
    for (int member = 0; has_inputs && member < members; ++member) {
      if (member == self) continue;
      input.read(start_of(member, done), count_of(member, done),
                 lanes + (channel.lane_index(self, member) * lane));
    }
    co_await channel.step(has_result ? lane : 0, has_inputs ? lane : 0);
    for (int member = 0; has_result && member < members; ++member) {
      if (member == self) continue;
      plan.receives[0].write(start_of(member, done - window), count_of(member, done - window),
                             channel.peer_message(member).common.data());
    }
    if (has_inputs) {
      reducer.from_lanes(input, start_of(self, done), count_of(self, done),
                         channel.outbox() + (members * lane), channel.outbox());
    }
  }
}

Task<> reducescatter(Channel& channel, const Plan& plan) {
  WindowReducer reducer(channel, plan);
  Lanes lanes(channel, plan);
  const Sequence& own = plan.sends[channel.rank()];
  for (std::int64_t start = 0; start < plan.longest; start += lanes.window()) {
    co_await lanes.step(start);
    reducer.from_lanes(own, start, own.available(start, lanes.window()), channel.outbox(), nullptr);
  }
}

}  // namespace roundel
