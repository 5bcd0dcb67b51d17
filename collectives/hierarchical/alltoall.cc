#include "collectives/hierarchical/algorithms.h"
#include "collectives/hierarchical/stages.h"
#include "collectives/hierarchical/traffic.h"
#include "collectives/local/algorithms.h"

namespace roundel::hierarchical {
namespace {

/// No two members need the same bytes, so an agent would save nothing: members on different hosts
/// send to each other directly.
class Shuffle {
 public:
  Shuffle(Communicator& comm, const Plan& plan) : comm_(comm), plan_(plan) {
    const HostMap& hosts = comm.hosts();
    for (const int host : hosts.others()) {
      for (const int member : hosts.on(host)) {
        if (plan.sends[member].size() > 0) targets_.push_back(member);
        if (plan.receives[member].size() > 0) sources_.push_back(member);
      }
    }
  }

  Task<> send() {
    std::byte* staging = comm_.borrow(std::ssize(targets_) * window_bytes_);
    Traffic traffic;
    for (std::int64_t chunk = 0; chunk < chunks_; ++chunk) {
      for (std::int64_t i = 0; i < std::ssize(targets_); ++i) {
        traffic.send(comm_.stream(targets_[i], Flow::inputs),
                     window(plan_.sends[targets_[i]], chunk), staging + (i * window_bytes_));
      }
      co_await traffic.complete();
      sent_.count();
    }
  }

  /// By way of an inbox, since in place a window replaces one that may not have left yet.
  Task<> receive() {
    std::byte* inbox = comm_.borrow(std::ssize(sources_) * window_bytes_);
    Traffic traffic;
    for (std::int64_t chunk = 0; chunk < chunks_; ++chunk) {
      for (std::int64_t i = 0; i < std::ssize(sources_); ++i) {
        const std::int64_t bytes = plan_.bytes(window(plan_.receives[sources_[i]], chunk).count);
        traffic.receive(comm_.stream(sources_[i], Flow::inputs))
            .add(inbox + (i * window_bytes_), bytes);
      }
      co_await traffic.complete();
      co_await sent_.passes(chunk);
      for (std::int64_t i = 0; i < std::ssize(sources_); ++i) {
        window(plan_.receives[sources_[i]], chunk).write(inbox + (i * window_bytes_));
      }
    }
  }

  Task<> swap_within() {
    Plan stage;
    stage.reset(Pattern::alltoall, comm_.local().size(), plan_.scalar(), plan_.wire());
    for (int seat = 0; const int member : comm_.hosts().here()) {
      stage.sends[seat] = plan_.sends[member];
      stage.receives[seat++] = plan_.receives[member];
    }
    stage.longest = comm_.local().size() > 1 ? plan_.longest : stage.sends[0].size();
    co_await roundel::alltoall(comm_.local(), stage);
  }

 private:
  Stretch window(const Sequence& sequence, std::int64_t chunk) const {
    return Stretch::of(sequence, chunk * window_, window_);
  }

  Communicator& comm_;
  const Plan& plan_;
  std::int64_t window_ = part_size(comm_, plan_, comm_.size() - 1, plan_.longest);
  std::int64_t window_bytes_ = plan_.bytes(window_);
  std::int64_t chunks_ = ceil_div(plan_.longest, window_);
  std::vector<int> targets_;
  std::vector<int> sources_;
  Tally sent_;
};

}  // namespace

Task<> alltoall(Communicator& comm, const Plan& plan) {
  Shuffle shuffle(comm, plan);
  co_await together(shuffle.send(), shuffle.receive(), shuffle.swap_within());
}

}  // namespace roundel::hierarchical
