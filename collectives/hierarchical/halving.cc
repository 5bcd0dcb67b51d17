// The `halving` allreduce between hosts: a reducescatter by recursive halving, and then an
// allgather by recursive doubling.
//
// On the way up the tree of hosts, the *segment* of a slice that a host owns shrinks at each level
// (segments.h). The results come back down along the same edges.
#include <cstring>

#include "collectives/hierarchical/algorithms.h"
#include "collectives/hierarchical/rail.h"
#include "collectives/hierarchical/segments.h"
#include "collectives/hierarchical/transfer_group.h"
#include "collectives/nan_report.h"

namespace roundel::hierarchical {
namespace {

/// Each level and direction is a pipeline stage with its own streams, so several chunks are in
/// progress at once.
class Halving {
 public:
  Halving(Communicator& comm, const Plan& plan, const HostArithmetic& arithmetic, Rail& rail)
      : comm_(comm), plan_(plan), arithmetic_(arithmetic), rail_(rail) {}

  // NOLINTNEXTLINE(misc-no-recursion): as deep as the tree.
  Task<> stages_from(std::size_t level) {
    if (level == levels_.size()) return finish();
    return together(reduce_level(level), gather_level(level), stages_from(level + 1));
  }

 private:
  /// Sends the neighbours the parts that become theirs, and adds their data to the part that stays.
  Task<> reduce_level(std::size_t level) {
    const auto& [tree_step, self, neighbours] = levels_[level];
    const bool sends = arithmetic_.contributes(tree_step.own);
    const bool receives = arithmetic_.contributes(tree_step.other);
    const std::int64_t longest = (rail_.slice_size() / self.after.hosts) + grain_;
    std::byte* inbox = comm_.borrow_scratch(2 * arithmetic_.total_bytes(longest));
    std::byte* widened = inbox + arithmetic_.total_bytes(longest);
    const std::int64_t own_width = width_from(tree_step.own);
    const std::int64_t other_width = width_from(tree_step.other);
    TransferGroup transfers;
    for (std::int64_t chunk = 0; chunk < rail_.chunks(); ++chunk) {
      co_await (level == 0 ? rail_.partials_ready : reduced_[level - 1]).wait_for(chunk);
      const std::byte* own = level == 0 && sends ? take_partial(chunk) : totals(chunk, 0);
      const Interval kept = part(self.after, chunk);
      for (const HostSegments& other : neighbours) {
        Stream& stream = stream_to(other, Flow::inputs);
        const Interval out = part(self.before, chunk) & part(other.after, chunk);
        const Interval in = kept & part(other.before, chunk);
        if (sends)
          transfers.send(stream).add(own + (out.first * own_width), out.size() * own_width);
        if (!receives || in.size() == 0) continue;
        transfers.receive(stream).add(inbox + ((in.first - kept.first) * other_width),
                                      in.size() * other_width);
      }
      co_await transfers.complete();
      std::byte* total = totals(chunk, kept.first);
      const std::byte* ours = own + (kept.first * own_width);
      add_up(tree_step, sends ? as_totals(ours, own_width, kept.size(), total) : nullptr,
             receives ? as_totals(inbox, other_width, kept.size(), widened) : nullptr, kept.size(),
             total);
      reduced_[level].increment();
    }
  }

  /// At the root, this host's segment holds the total of all hosts.
  Task<> finish() {
    for (std::int64_t chunk = 0; chunk < rail_.chunks(); ++chunk) {
      co_await reduced_.back().wait_for(chunk);
      const Interval own = part(levels_.back().self.after, chunk);
      std::byte* result = results(chunk) + plan_.bytes(own.first);
      arithmetic_.to_result(totals(chunk, own.first), own.size(), result, nullptr);
      if (plan_.nan_report != nullptr) {
        const SequenceRange positions = rail_.positions(chunk);
        inspect_result(plan_, {positions.sequence, positions.start + own.first, own.size()},
                       result);
      }
      to_gather_.back().increment();
    }
  }

  /// Exchanges results, until this host has those of the segment that it owned before this level.
  Task<> gather_level(std::size_t level) {
    const HostSegments& self = levels_[level].self;
    TransferGroup transfers;
    for (std::int64_t chunk = 0; chunk < rail_.chunks(); ++chunk) {
      co_await to_gather_[level].wait_for(chunk);
      std::byte* values = results(chunk);
      for (const HostSegments& other : levels_[level].neighbours) {
        Stream& stream = stream_to(other, Flow::results);
        const Interval out = part(self.after, chunk) & part(other.before, chunk);
        const Interval in = part(self.before, chunk) & part(other.after, chunk);
        transfers.send(stream).add(values + plan_.bytes(out.first), plan_.bytes(out.size()));
        transfers.receive(stream).add(values + plan_.bytes(in.first), plan_.bytes(in.size()));
      }
      co_await transfers.complete();
      if (level == 0 && values == spare(chunk)) rail_.result(chunk).write(values);
      (level == 0 ? rail_.results_ready : to_gather_[level - 1]).increment();
    }
  }

  const std::byte* take_partial(std::int64_t chunk) {
    const auto [input, start, count] = rail_.partial(chunk);
    const std::byte* partial = view_of(*input, start, count, spare(chunk));
    if (plan_.nan_report != nullptr && arithmetic_.has_nothing_to_reduce()) {
      inspect_input(plan_, rail_.positions(chunk), partial, comm_.hosts().self());
    }
    return partial;
  }

  /// Bytes per scalar. A single host sends its partial in the wire type. Several send totals.
  std::int64_t width_from(HostRange range) const {
    return range.size() == 1 ? plan_.bytes(1) : arithmetic_.total_bytes(1);
  }
  const std::byte* as_totals(const std::byte* values, std::int64_t width, std::int64_t count,
                             std::byte* room) const {
    if (width == arithmetic_.total_bytes(1)) return values;
    arithmetic_.to_total(values, count, room);
    return room;
  }
  /// `ours` or `theirs` is null if all members on its range of hosts have called join().
  void add_up(const TreeStep& tree_step, const std::byte* ours, const std::byte* theirs,
              std::int64_t count, std::byte* total) const {
    if (ours != nullptr && theirs != nullptr) {
      const bool is_lower = tree_step.is_lower();
      arithmetic_.combine(is_lower ? ours : theirs, is_lower ? theirs : ours, count, total);
    } else if (const std::byte* only = ours != nullptr ? ours : theirs;
               only != nullptr && only != total) {
      std::memcpy(total, only, arithmetic_.total_bytes(count));
    }
  }

  Interval part(const Segment& segment, std::int64_t chunk) const {
    return segment.of(rail_.positions(chunk).count, grain_);
  }
  Stream& stream_to(const HostSegments& other, Flow flow) {
    return comm_.stream(rail_.peer_on(other.host), flow);
  }
  std::int64_t slot_of(std::int64_t chunk) const {
    return chunk % kPipelineDepth * rail_.slice_size();
  }
  std::byte* totals(std::int64_t chunk, std::int64_t position) const {
    return totals_ + arithmetic_.total_bytes(slot_of(chunk) + position);
  }
  /// Scratch memory for a partial or a result that is not contiguous.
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
  std::vector<HalvingStep> levels_ = halving_steps_of(comm_.hosts().host(), comm_.hosts().count());
  std::byte* totals_ =
      comm_.borrow_scratch(arithmetic_.total_bytes(kPipelineDepth * rail_.slice_size()));
  std::byte* spare_ = comm_.borrow_scratch(plan_.bytes(kPipelineDepth * rail_.slice_size()));
  /// By level: the chunks that have passed it going up, and that have reached it going down.
  std::vector<ChunkCounter> reduced_ = std::vector<ChunkCounter>(levels_.size());
  std::vector<ChunkCounter> to_gather_ = std::vector<ChunkCounter>(levels_.size());
};

}  // namespace

Task<> allreduce_halving(Communicator& comm, const Plan& plan) {
  const HostArithmetic arithmetic(comm.hosts(), plan);
  Rail rail(comm, plan, arithmetic, Rail::count_for(comm, plan), 1);
  if (!rail.is_active()) {
    co_await rail.run_local_stages();
    co_return;
  }
  Halving halving(comm, plan, arithmetic, rail);
  co_await together(rail.run_local_stages(), halving.stages_from(0));
}

}  // namespace roundel::hierarchical
