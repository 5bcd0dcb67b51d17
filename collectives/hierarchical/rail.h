// The stages within a host that the `doubling`, `direct` and `halving` allreduces share.
//
// A *rail* is the set of members with the same local rank on all hosts. Each chunk is cut into one
// *slice* per rail, and goes through three stages:
//
//   1. A local reducescatter leaves the host's partial of each slice in a slot of its rail.
//   2. The rail allreduces that slice between hosts. This stage is the algorithm's own.
//   3. A local allgather copies the results from the slots to the outputs.
//
// A rank that is alone on its host needs no slots: its rail works on the tensors themselves.
#pragma once

#include <optional>

#include "collectives/hierarchical/arithmetic.h"
#include "collectives/hierarchical/pipeline.h"

namespace roundel {

/// This rank's view of its rail, for one allreduce.
class Rail {
 public:
  /// How many rails to use for a message.
  static int count_for(const Communicator& comm, const Plan& plan);
  /// Local ranks from `rails` on are inactive: they run only the local stages. A full slice divides
  /// evenly into `parts` messages.
  Rail(Communicator& comm, const Plan& plan, const HostArithmetic& arithmetic, int rails,
       int parts);

  bool is_active() const { return comm_.hosts().local_rank() < rails_; }
  /// This rail's member on a host.
  int peer_on(int host) const { return comm_.hosts().on(host)[comm_.hosts().local_rank()]; }
  std::int64_t chunks() const { return ceil_div(plan_.longest, rails_ * slice_size_); }
  std::int64_t slice_size() const { return slice_size_; }
  /// The positions in the tensors of this rail's slice of a chunk.
  SequenceRange positions(std::int64_t chunk) const {
    return slice(plan_.sends[0], chunk, comm_.hosts().local_rank());
  }
  SequenceRange partial(std::int64_t chunk) const { return own(plan_.sends[0], chunk); }
  SequenceRange result(std::int64_t chunk) const { return own(plan_.receives[0], chunk); }

  /// Stages 1 and 3, which every local rank must run.
  Task<> run_local_stages();

  /// Chunks whose partial is ready.
  ChunkCounter partials_ready;
  /// Chunks whose result is complete. Stage 2 increments it.
  ChunkCounter results_ready;

 private:
  SequenceRange slice(const Sequence& tensors, std::int64_t chunk, int local_rank) const;
  SequenceRange own(const Sequence& tensors, std::int64_t chunk) const;
  Task<> local_reducescatter(std::int64_t chunk);
  Task<> local_allgather(std::int64_t chunk);

  Communicator& comm_;
  const Plan& plan_;
  const HostArithmetic& arithmetic_;
  int rails_;
  std::int64_t slice_size_;
  std::optional<ChunkSlots> slots_;
  Plan stage_;
};

}  // namespace roundel
