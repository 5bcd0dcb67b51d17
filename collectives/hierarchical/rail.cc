#include "collectives/hierarchical/rail.h"

#include "collectives/local/algorithms.h"

namespace roundel {
namespace {

/// Another rail brings its own core and NIC, but also messages of its own.
constexpr std::int64_t kBytesPerRail = 128 << 10;

/// A message of middling size is cut finer than a chunk, so that its stages overlap too.
std::int64_t slice_size_for(const Communicator& comm, const Plan& plan, int rails, int parts) {
  const std::int64_t finest = (256 << 10) / plan.bytes(1);
  const std::int64_t share = ceil_div(plan.longest, rails);
  const std::int64_t wanted = std::min(share, std::max(finest, share / kChunksUnderWay));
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
  if (!arithmetic.has_nothing_to_reduce()) slots_.emplace(comm, plan, carries() ? slice_size_ : 0);
}

Stretch Rail::slice(const Sequence& tensors, std::int64_t chunk, int seat) const {
  const std::int64_t whole = rails_ * slice_size_;
  return Stretch::of(tensors, chunk * whole, whole).share(seat, rails_);
}

Stretch Rail::own(const Sequence& tensors, std::int64_t chunk) const {
  const Stretch stretch = slice(tensors, chunk, comm_.hosts().seat());
  return slots_ ? slots_->at(chunk, 0, stretch.count) : stretch;
}

Task<> Rail::serve_host() {
  const std::int64_t lag = std::min(kChunksUnderWay, chunks());
  for (std::int64_t chunk = 0; chunk < chunks() + lag; ++chunk) {
    if (chunk >= lag) {
      if (carries()) co_await delivered.passes(chunk - lag);
      if (slots_) co_await spread_within(chunk - lag);
    }
    if (chunk >= chunks()) continue;
    if (slots_ && arithmetic_.contributes(comm_.hosts().host())) co_await reduce_within(chunk);
    supplied.count();
  }
}

Task<> Rail::reduce_within(std::int64_t chunk) {
  reset_stage(stage_, Pattern::reducescatter, comm_, plan_);
  for (int seat = 0; seat < rails_; ++seat)
    stage_.sends[seat].append(slice(plan_.sends[0], chunk, seat));
  stage_.receives[0].append(partial(chunk));
  stage_.reduction = arithmetic_.local_reduction();
  stage_.absent = arithmetic_.absent_seats();
  stage_.longest = stage_.sends[0].size();
  return reducescatter(comm_.local(), stage_);
}

Task<> Rail::spread_within(std::int64_t chunk) {
  reset_stage(stage_, Pattern::allgather, comm_, plan_);
  stage_.sends[0].append(result(chunk));
  for (int seat = 0; seat < rails_; ++seat) {
    stage_.receives[seat].append(slice(plan_.receives[0], chunk, seat));
  }
  stage_.longest = stage_.receives[0].size();
  return allgather(comm_.local(), stage_);
}

}  // namespace roundel
