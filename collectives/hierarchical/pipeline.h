// Building blocks of the pipelines between hosts: progress counters, chunk sizes, and memory for
// the chunks in progress.
#pragma once

#include "collectives/communicator.h"
#include "collectives/local/windows.h"
#include "collectives/plan.h"

namespace roundel {

/// How many chunks may be between a pipeline's first stage and its last.
inline constexpr std::int64_t kPipelineDepth = 4;

/// Counts the chunks that a stage has finished, so that other stages can wait for it.
class ChunkCounter {
 public:
  void increment() { ++chunks_; }
  /// Waits until the stage has finished that chunk. A negative chunk needs no wait.
  auto wait_for(std::int64_t chunk) const {
    return until([this, chunk] { return chunks_ > chunk; });
  }

 private:
  std::int64_t chunks_ = 0;
};

/// The scalars per chunk, in whole cache lines, for each of `parts` that share the chunk and have
/// `total` scalars each to send. With many parts the chunk grows, since tiny messages are slow.
inline std::int64_t part_size(const Communicator& comm, const Plan& plan, int parts,
                              std::int64_t total) {
  const std::int64_t chunk = comm.chunk_bytes();
  const std::int64_t bytes = std::min(std::max(chunk / parts, chunk / 32), plan.bytes(total));
  return std::max<std::int64_t>(ceil_div(bytes, 64), 1) * scalars_per_line(plan);
}

/// A ring buffer with one *slot* for each chunk in progress. Like the tensors, it holds the scalar
/// type, and is cast to the wire type only when it is sent to another host.
class ChunkSlots {
 public:
  ChunkSlots(Communicator& comm, const Plan& plan, std::int64_t chunk_size)
      : chunk_size_(chunk_size) {
    const std::int64_t count = kPipelineDepth * chunk_size;
    memory_.reset(plan.scalar(), plan.wire());
    memory_.append({comm.borrow_scratch(byte_count(plan.scalar(), {count})), count});
  }

  SequenceRange at(std::int64_t chunk, std::int64_t first, std::int64_t count) const {
    return {&memory_, (chunk % kPipelineDepth * chunk_size_) + first, count};
  }

 private:
  std::int64_t chunk_size_;
  Sequence memory_;
};

/// Prepares the plan of a local stage, which moves data between `plan`'s tensors and slots without
/// casting it.
inline void reset_stage(Plan& stage, Pattern pattern, const Communicator& comm, const Plan& plan) {
  stage.reset(pattern, comm.local().size(), plan.scalar(), plan.scalar());
  stage.parent_members = comm.hosts().here();
  if (plan.nan_report != nullptr) stage.report_to(*plan.nan_report);
}

}  // namespace roundel
