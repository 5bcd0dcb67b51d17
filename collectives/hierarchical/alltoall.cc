// Alltoall across hosts. No two members need the same bytes, so a relay would save nothing: members
// on different hosts send to each other directly.
#include "collectives/hierarchical/algorithms.h"
#include "collectives/hierarchical/pipeline.h"
#include "collectives/hierarchical/transfer_group.h"
#include "collectives/local/algorithms.h"

namespace roundel::hierarchical {
namespace {

class Alltoall {
 public:
  Alltoall(Communicator& comm, const Plan& plan) : comm_(comm), plan_(plan) {
    const HostMap& hosts = comm.hosts();
    for (const int host : hosts.others()) {
      for (const int member : hosts.on(host)) {
        if (plan.sends[member].size() > 0) targets_.push_back(member);
        if (plan.receives[member].size() > 0) sources_.push_back(member);
      }
    }
  }

  Task<> send() {
    std::byte* staging = comm_.borrow_scratch(std::ssize(targets_) * window_bytes_);
    TransferGroup transfers;
    for (std::int64_t chunk = 0; chunk < chunks_; ++chunk) {
      for (std::int64_t i = 0; i < std::ssize(targets_); ++i) {
        transfers.send(comm_.stream(targets_[i], Flow::inputs),
                       window(plan_.sends[targets_[i]], chunk), staging + (i * window_bytes_));
      }
      co_await transfers.complete();
      sent_.increment();
    }
  }

  /// Receives into scratch memory. In place, a window overwrites one that may not have been sent
  /// yet.
  Task<> receive() {
    std::byte* inbox = comm_.borrow_scratch(std::ssize(sources_) * window_bytes_);
    TransferGroup transfers;
    for (std::int64_t chunk = 0; chunk < chunks_; ++chunk) {
      for (std::int64_t i = 0; i < std::ssize(sources_); ++i) {
        const std::int64_t bytes = plan_.bytes(window(plan_.receives[sources_[i]], chunk).count);
        transfers.receive(comm_.stream(sources_[i], Flow::inputs))
            .add(inbox + (i * window_bytes_), bytes);
      }
      co_await transfers.complete();
      co_await sent_.wait_for(chunk);
      for (std::int64_t i = 0; i < std::ssize(sources_); ++i) {
        window(plan_.receives[sources_[i]], chunk).write(inbox + (i * window_bytes_));
      }
    }
  }

  Task<> local_alltoall() {
    Plan stage;
    stage.reset(Pattern::alltoall, comm_.local().size(), plan_.scalar(), plan_.wire());
    for (int local_rank = 0; const int member : comm_.hosts().here()) {
      stage.sends[local_rank] = plan_.sends[member];
      stage.receives[local_rank++] = plan_.receives[member];
    }
    stage.longest = comm_.local().size() > 1 ? plan_.longest : stage.sends[0].size();
    co_await roundel::alltoall(comm_.local(), stage);
  }

 private:
  SequenceRange window(const Sequence& sequence, std::int64_t chunk) const {
    return SequenceRange::of(sequence, chunk * window_, window_);
  }

  Communicator& comm_;
  const Plan& plan_;
  std::int64_t window_ = part_size(comm_, plan_, comm_.size() - 1, plan_.longest);
  std::int64_t window_bytes_ = plan_.bytes(window_);
  std::int64_t chunks_ = ceil_div(plan_.longest, window_);
  std::vector<int> targets_;
  std::vector<int> sources_;
  ChunkCounter sent_;
};

}  // namespace

Task<> alltoall(Communicator& comm, const Plan& plan) {
  Alltoall stages(comm, plan);
  co_await together(stages.send(), stages.receive(), stages.local_alltoall());
}

}  // namespace roundel::hierarchical
