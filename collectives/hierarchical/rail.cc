#include "collectives/hierarchical/rail.h"

#include "collectives/local/algorithms.h"

namespace roundel {
namespace {

/// Each further rail adds a core and perhaps a NIC, but also more messages.
constexpr std::int64_t kBytesPerRail = 128 << 10;

/// A medium message is cut finer than the chunk size, so that its stages overlap too.
std::int64_t slice_size_for(const Communicator& comm, const Plan& plan, int rails, int parts) {
  const std::int64_t finest = (256 << 10) / plan.bytes(1);
  const std::int64_t share = ceil_div(plan.longest, rails);
  const std::int64_t wanted = std::min(share, std::max(finest, share / kPipelineDepth));
  return parts * part_size(comm, plan, parts, ceil_div(wanted, parts));
}

}  // namespace

int Rail::count_for(const Communicator& comm, const Plan& plan) {
  const std::int64_t wanted = plan.bytes(plan.longest) / kBytesPerRail;
  return static_cast<int>(std::clamp<std::int64_t>(wanted, 1, comm.hosts().fewest()));
}

Rail::Rail(Communicator& comm, const Plan& plan, const HostArithmetic& arithmetic, int rails,
           int parts)
    : comm_(comm),
      plan_(plan),
      arithmetic_(arithmetic),
      rails_(rails),
      slice_size_(slice_size_for(comm, plan, rails, parts)) {
  if (!arithmetic.has_nothing_to_reduce())
    slots_.emplace(comm, plan, is_active() ? slice_size_ : 0);
}

SequenceRange Rail::slice(const Sequence& tensors, std::int64_t chunk, int local_rank) const {
  const std::int64_t whole = rails_ * slice_size_;
  return SequenceRange::of(tensors, chunk * whole, whole).share(local_rank, rails_);
}

SequenceRange Rail::own(const Sequence& tensors, std::int64_t chunk) const {
  const SequenceRange range = slice(tensors, chunk, comm_.hosts().local_rank());
  return slots_ ? slots_->at(chunk, 0, range.count) : range;
}

Task<> Rail::run_local_stages() {
  const std::int64_t lag = std::min(kPipelineDepth, chunks());
  for (std::int64_t chunk = 0; chunk < chunks() + lag; ++chunk) {
    if (chunk >= lag) {
      if (is_active()) co_await results_ready.wait_for(chunk - lag);
      if (slots_) co_await local_allgather(chunk - lag);
    }
    if (chunk >= chunks()) continue;
    if (slots_ && arithmetic_.contributes(comm_.hosts().host()))
      co_await local_reducescatter(chunk);
    partials_ready.increment();
  }
}

Task<> Rail::local_reducescatter(std::int64_t chunk) {
  reset_stage(stage_, Pattern::reducescatter, comm_, plan_);
  for (int local_rank = 0; local_rank < rails_; ++local_rank)
    stage_.sends[local_rank].append(slice(plan_.sends[0], chunk, local_rank));
  stage_.receives[0].append(partial(chunk));
  stage_.reduction = arithmetic_.local_reduction();
  stage_.absent = arithmetic_.absent_local_ranks();
  stage_.longest = stage_.sends[0].size();
  return reducescatter(comm_.local(), stage_);
}

Task<> Rail::local_allgather(std::int64_t chunk) {
  reset_stage(stage_, Pattern::allgather, comm_, plan_);
  stage_.sends[0].append(result(chunk));
  for (int local_rank = 0; local_rank < rails_; ++local_rank) {
    stage_.receives[local_rank].append(slice(plan_.receives[0], chunk, local_rank));
  }
  stage_.longest = stage_.receives[0].size();
  return allgather(comm_.local(), stage_);
}

}  // namespace roundel
