#include <cstring>

#include "collectives/hierarchical/algorithms.h"
#include "collectives/hierarchical/rail.h"
#include "collectives/hierarchical/segments.h"
#include "collectives/hierarchical/traffic.h"
#include "collectives/inspection.h"

namespace roundel::hierarchical {
namespace {

/// Each chunk climbs the tree of hosts, while a host's stake in its total shrinks, and the results
/// come down the same way. Every level and direction has its own streams, and is a stage of its
/// own, so several chunks are on the way at once.
class Halving {
 public:
  Halving(Communicator& comm, const Plan& plan, const HostArithmetic& arithmetic, Rail& rail)
      : comm_(comm), plan_(plan), arithmetic_(arithmetic), rail_(rail) {}

  // NOLINTNEXTLINE(misc-no-recursion): as deep as the tree.
  Task<> stages_from(std::size_t level) {
    if (level == trades_.size()) return finish();
    return together(climb(level), descend(level), stages_from(level + 1));
  }

 private:
  /// Hands the neighbours what becomes theirs, and adds theirs to what stays.
  Task<> climb(std::size_t level) {
    const auto& [meeting, self, neighbours] = trades_[level];
    const bool gives = arithmetic_.contributes(meeting.own);
    const bool gets = arithmetic_.contributes(meeting.other);
    const std::int64_t longest = (rail_.slice_size() / self.after.hosts) + grain_;
    std::byte* inbox = comm_.borrow(2 * arithmetic_.total_bytes(longest));
    std::byte* widened = inbox + arithmetic_.total_bytes(longest);
    const std::int64_t own_width = width_from(meeting.own);
    const std::int64_t other_width = width_from(meeting.other);
    Traffic traffic;
    for (std::int64_t chunk = 0; chunk < rail_.chunks(); ++chunk) {
      co_await (level == 0 ? rail_.supplied : climbed_[level - 1]).passes(chunk);
      const std::byte* own = level == 0 && gives ? take_partial(chunk) : totals(chunk, 0);
      const Interval kept = part(self.after, chunk);
      for (const Trader& other : neighbours) {
        Stream& stream = stream_to(other, Flow::inputs);
        const Interval out = part(self.before, chunk) & part(other.after, chunk);
        const Interval in = kept & part(other.before, chunk);
        if (gives) traffic.send(stream).add(own + (out.first * own_width), out.size() * own_width);
        if (!gets || in.size() == 0) continue;
        traffic.receive(stream).add(inbox + ((in.first - kept.first) * other_width),
                                    in.size() * other_width);
      }
      co_await traffic.complete();
      std::byte* total = totals(chunk, kept.first);
      const std::byte* ours = own + (kept.first * own_width);
      add_up(meeting, gives ? as_totals(ours, own_width, kept.size(), total) : nullptr,
             gets ? as_totals(inbox, other_width, kept.size(), widened) : nullptr, kept.size(),
             total);
      climbed_[level].count();
    }
  }

  /// At the top, this host's stake is the total of all.
  Task<> finish() {
    for (std::int64_t chunk = 0; chunk < rail_.chunks(); ++chunk) {
      co_await climbed_.back().passes(chunk);
      const Interval own = part(trades_.back().self.after, chunk);
      std::byte* result = results(chunk) + plan_.bytes(own.first);
      arithmetic_.to_result(totals(chunk, own.first), own.size(), result, nullptr);
      if (plan_.findings != nullptr) {
        const Stretch place = rail_.place(chunk);
        inspect_result(plan_, {place.sequence, place.start + own.first, own.size()}, result);
      }
      descending_.back().count();
    }
  }

  /// Gets the results of all that this host owned before that level.
  Task<> descend(std::size_t level) {
    const Trader& self = trades_[level].self;
    Traffic traffic;
    for (std::int64_t chunk = 0; chunk < rail_.chunks(); ++chunk) {
      co_await descending_[level].passes(chunk);
      std::byte* values = results(chunk);
      for (const Trader& other : trades_[level].neighbours) {
        Stream& stream = stream_to(other, Flow::results);
        const Interval out = part(self.after, chunk) & part(other.before, chunk);
        const Interval in = part(self.before, chunk) & part(other.after, chunk);
        traffic.send(stream).add(values + plan_.bytes(out.first), plan_.bytes(out.size()));
        traffic.receive(stream).add(values + plan_.bytes(in.first), plan_.bytes(in.size()));
      }
      co_await traffic.complete();
      if (level == 0 && values == spare(chunk)) rail_.result(chunk).write(values);
      (level == 0 ? rail_.delivered : descending_[level - 1]).count();
    }
  }

  const std::byte* take_partial(std::int64_t chunk) {
    const auto [input, start, count] = rail_.partial(chunk);
    const std::byte* partial = view_of(*input, start, count, spare(chunk));
    if (plan_.findings != nullptr && arithmetic_.has_nothing_to_reduce()) {
      inspect_input(plan_, rail_.place(chunk), partial, comm_.hosts().self());
    }
    return partial;
  }

  /// Bytes for each scalar. A lone host sends its partial as it is, and longer runs send totals.
  std::int64_t width_from(HostRun run) const {
    return run.size() == 1 ? plan_.bytes(1) : arithmetic_.total_bytes(1);
  }
  const std::byte* as_totals(const std::byte* values, std::int64_t width, std::int64_t count,
                             std::byte* room) const {
    if (width == arithmetic_.total_bytes(1)) return values;
    arithmetic_.to_total(values, count, room);
    return room;
  }
  /// Either is null if all members of its run have joined.
  void add_up(const TreeStep& meeting, const std::byte* ours, const std::byte* theirs,
              std::int64_t count, std::byte* total) const {
    if (ours != nullptr && theirs != nullptr) {
      const bool is_lower = meeting.is_lower();
      arithmetic_.combine(is_lower ? ours : theirs, is_lower ? theirs : ours, count, total);
    } else if (const std::byte* only = ours != nullptr ? ours : theirs;
               only != nullptr && only != total) {
      std::memcpy(total, only, arithmetic_.total_bytes(count));
    }
  }

  Interval part(const Segment& stake, std::int64_t chunk) const {
    return stake.of(rail_.place(chunk).count, grain_);
  }
  Stream& stream_to(const Trader& other, Flow flow) {
    return comm_.stream(rail_.peer_on(other.host), flow);
  }
  std::int64_t slot_of(std::int64_t chunk) const {
    return chunk % kChunksUnderWay * rail_.slice_size();
  }
  std::byte* totals(std::int64_t chunk, std::int64_t position) const {
    return totals_ + arithmetic_.total_bytes(slot_of(chunk) + position);
  }
  /// For a partial or a result that does not lie in one piece.
  std::byte* spare(std::int64_t chunk) const { return spare_ + plan_.bytes(slot_of(chunk)); }
  std::byte* results(std::int64_t chunk) const {
    const auto [output, start, count] = rail_.result(chunk);
    std::byte* in_place = output->address(start, count);
    return in_place != nullptr ? in_place : spare(chunk);
  }

  Communicator& comm_;
  const Plan& plan_;
  const HostArithmetic& arithmetic_;
  Rail& rail_;
  std::int64_t grain_ = scalars_per_line(plan_);
  std::vector<Trade> trades_ = trades_of(comm_.hosts().host(), comm_.hosts().count());
  std::byte* totals_ = comm_.borrow(arithmetic_.total_bytes(kChunksUnderWay * rail_.slice_size()));
  std::byte* spare_ = comm_.borrow(plan_.bytes(kChunksUnderWay * rail_.slice_size()));
  /// By level: the chunks that have passed it on their way up, and reached it on their way down.
  std::vector<Tally> climbed_ = std::vector<Tally>(trades_.size());
  std::vector<Tally> descending_ = std::vector<Tally>(trades_.size());
};

}  // namespace

Task<> allreduce_halving(Communicator& comm, const Plan& plan) {
  const HostArithmetic arithmetic(comm.hosts(), plan);
  Rail rail(comm, plan, arithmetic, Rail::count_for(comm, plan), 1);
  if (!rail.carries()) {
    co_await rail.serve_host();
    co_return;
  }
  Halving halving(comm, plan, arithmetic, rail);
  co_await together(rail.serve_host(), halving.stages_from(0));
}

}  // namespace roundel::hierarchical
