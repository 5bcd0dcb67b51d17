#include "collectives/hierarchical/algorithms.h"
#include "collectives/hierarchical/partials.h"
#include "collectives/hierarchical/stages.h"
#include "collectives/local/algorithms.h"

namespace roundel::hierarchical {
namespace {

/// On every host, a member's agent reduces that host's part of the member's share and sends it on.
/// A slot holds one window for each of the agent's clients.
class Scatter {
 public:
  Scatter(Communicator& comm, const Plan& plan) : comm_(comm), plan_(plan) {
    if (!arithmetic_.has_nothing_to_reduce())
      slots_.emplace(comm, plan, std::ssize(own_clients()) * window_);
  }

  Task<> reduce_within() {
    Plan stage;
    for (std::int64_t chunk = 0; chunk < chunks_; ++chunk) {
      co_await summed_.passes(chunk - kChunksUnderWay);
      if (slots_) {
        reset_stage(stage, Pattern::reducescatter, comm_, plan_);
        for (std::size_t seat = 0; seat < clients_.size(); ++seat) {
          for (const int client : clients_[seat]) stage.sends[seat].append(input(client, chunk));
          stage.longest = std::max(stage.longest, stage.sends[seat].size());
        }
        for (std::size_t i = 0; i < own_clients().size(); ++i)
          stage.receives[0].append(partial(i, chunk));
        stage.reduction = arithmetic_.local_reduction();
        co_await roundel::reducescatter(comm_.local(), stage);
      }
      supplied_.count();
    }
  }

  Task<> send_partials() {
    std::byte* staging = comm_.borrow(plan_.bytes(std::ssize(own_clients()) * window_));
    Traffic traffic;
    for (std::int64_t chunk = 0; chunk < chunks_; ++chunk) {
      co_await supplied_.passes(chunk);
      for (std::int64_t i = 0; i < std::ssize(own_clients()); ++i) {
        if (own_clients()[i] == hosts_.self()) continue;
        traffic.send(comm_.stream(own_clients()[i], Flow::inputs), partial(i, chunk),
                     staging + plan_.bytes(i * window_));
      }
      co_await traffic.complete();
      sent_.count();
    }
  }

  Task<> sum_own_share() {
    std::vector<int> agents(hosts_.count());
    for (int host = 0; host < hosts_.count(); ++host)
      agents[host] = hosts_.agent(host, hosts_.self());
    Partials partials(comm_, plan_, arithmetic_, std::move(agents), window_);
    const int own = index_of(own_clients(), hosts_.self());
    for (std::int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const Stretch result = Stretch::of(plan_.receives[0], chunk * window_, window_);
      co_await partials.fetch(result.count);
      co_await sent_.passes(chunk);
      partials.reduce(partial(own, chunk), result, result, nullptr);
      summed_.count();
    }
  }

 private:
  const std::vector<int>& own_clients() const { return clients_[hosts_.seat()]; }
  Stretch input(int member, std::int64_t chunk) const {
    return Stretch::of(plan_.sends[member], chunk * window_, window_);
  }
  /// For this agent's client of that index.
  Stretch partial(std::size_t index, std::int64_t chunk) const {
    const Stretch stretch = input(own_clients()[index], chunk);
    return slots_ ? slots_->at(chunk, static_cast<std::int64_t>(index) * window_, stretch.count)
                  : stretch;
  }

  Communicator& comm_;
  const Plan& plan_;
  const HostMap& hosts_ = comm_.hosts();
  HostArithmetic arithmetic_{hosts_, plan_};
  std::vector<std::vector<int>> clients_ = hosts_.clients();
  std::int64_t window_ = part_size(comm_, plan_, hosts_.most_clients(), plan_.longest);
  std::int64_t chunks_ = ceil_div(plan_.longest, window_);
  std::optional<Slots> slots_;
  Tally supplied_;
  Tally sent_;
  Tally summed_;
};

}  // namespace

Task<> reducescatter(Communicator& comm, const Plan& plan) {
  Scatter scatter(comm, plan);
  co_await together(scatter.reduce_within(), scatter.send_partials(), scatter.sum_own_share());
}

}  // namespace roundel::hierarchical
