// What the stages of a pipeline between hosts have in common.
#pragma once

#include "collectives/communicator.h"
#include "collectives/local/windows.h"
#include "collectives/plan.h"

namespace roundel {

/// How many chunks may be between a pipeline's first stage and its last.
inline constexpr std::int64_t kChunksUnderWay = 4;

/// How many chunks a stage has dealt with.
class Tally {
 public:
  void count() { ++chunks_; }
  /// Waits until that chunk is among them.
  auto passes(std::int64_t chunk) const {
    return until([this, chunk] { return chunks_ > chunk; });
  }

 private:
  std::int64_t chunks_ = 0;
};

/// Scalars at a time, in whole cache lines, for each of `parts` that share a chunk and have `total`
/// to carry. With many parts the chunk grows, since tiny messages cost more than they save.
inline std::int64_t part_size(const Communicator& comm, const Plan& plan, int parts,
                              std::int64_t total) {
  const std::int64_t chunk = comm.chunk_bytes();
  const std::int64_t bytes = std::min(std::max(chunk / parts, chunk / 32), plan.bytes(total));
  return std::max<std::int64_t>(ceil_div(bytes, 64), 1) * scalars_per_line(plan);
}

/// Room for the chunks that are under way. Like the tensors, it is cast only for another host.
class Slots {
 public:
  Slots(Communicator& comm, const Plan& plan, std::int64_t chunk_size) : chunk_size_(chunk_size) {
    const std::int64_t count = kChunksUnderWay * chunk_size;
    memory_.reset(plan.scalar(), plan.wire());
    memory_.append({comm.borrow(byte_count(plan.scalar(), {count})), count});
  }

  Stretch at(std::int64_t chunk, std::int64_t first, std::int64_t count) const {
    return {&memory_, (chunk % kChunksUnderWay * chunk_size_) + first, count};
  }

 private:
  std::int64_t chunk_size_;
  Sequence memory_;
};

/// Prepares a plan for a stage within the host, between a plan's tensors and slots. It never casts.
inline void reset_stage(Plan& stage, Pattern pattern, const Communicator& comm, const Plan& plan) {
  stage.reset(pattern, comm.local().size(), plan.scalar(), plan.scalar());
  stage.seats = comm.hosts().here();
  if (plan.findings != nullptr) stage.report_to(*plan.findings);
}

}  // namespace roundel
