#include "collectives/hierarchical/algorithms.h"
#include "collectives/hierarchical/stages.h"
#include "collectives/hierarchical/traffic.h"
#include "collectives/local/algorithms.h"

namespace roundel::hierarchical {
namespace {

/// On every host, a member's agent takes in that member's data, passes it on down the tree, and
/// shows it to the rest of the host. A slot holds one window for each of the agent's clients.
///
/// Two sources would share a stream if both were passed on, so only a lone one may be.
class Gather {
 public:
  Gather(Communicator& comm, const Plan& plan, int fan_out)
      : comm_(comm), plan_(plan), fan_out_(fan_out) {
    std::size_t sources = 0;
    for (std::vector<int>& clients : clients_) {
      std::erase_if(clients, [&](int member) { return plan.receives[member].size() == 0; });
      sources += clients.size();
    }
    window_ = part_size(comm, plan, sources == 1 ? 1 : hosts_.most_clients(), plan.longest);
    chunks_ = ceil_div(plan.longest, window_);
    const std::int64_t slot_size = std::ssize(own_clients()) * window_;
    // The output may be missing, so it serves only a rank that has nobody else to think of.
    const bool passes_on = sources == 1 && fan_out < hosts_.count() - 1;
    if (hosts_.here().size() > 1 || passes_on) slots_.emplace(comm, plan, slot_size);
    staging_in_ = comm.borrow(plan.bytes(slot_size));
    staging_out_ = comm.borrow(plan.bytes(slot_size));
  }

  Task<> take_in() {
    Traffic traffic;
    for (std::int64_t chunk = 0; chunk < chunks_; ++chunk) {
      co_await passed_on_.passes(chunk - kChunksUnderWay);
      co_await spread_.passes(chunk - kChunksUnderWay);
      for (std::int64_t i = 0; i < std::ssize(own_clients()); ++i) {
        const int source = own_clients()[i];
        if (source == hosts_.self()) continue;
        traffic.receive(stream_to((place_in_tree(source) - 1) / fan_out_, source), data(i, chunk),
                        staging_in_ + plan_.bytes(i * window_));
      }
      co_await traffic.complete();
      taken_in_.count();
    }
  }

  Task<> pass_on() {
    Traffic traffic;
    for (std::int64_t chunk = 0; chunk < chunks_; ++chunk) {
      for (std::int64_t i = 0; i < std::ssize(own_clients()); ++i) {
        const int source = own_clients()[i];
        const std::int64_t first = (std::int64_t{place_in_tree(source)} * fan_out_) + 1;
        const std::int64_t end = std::min<std::int64_t>(first + fan_out_, hosts_.count());
        if (first < end && source != hosts_.self()) co_await taken_in_.passes(chunk);
        for (std::int64_t child = first; child < end; ++child) {
          traffic.send(stream_to(child, source), data(i, chunk),
                       staging_out_ + plan_.bytes(i * window_));
        }
      }
      co_await traffic.complete();
      passed_on_.count();
    }
  }

  Task<> spread_within() {
    Plan stage;
    for (std::int64_t chunk = 0; chunk < chunks_; ++chunk) {
      co_await taken_in_.passes(chunk);
      reset_stage(stage, Pattern::allgather, comm_, plan_);
      for (std::size_t i = 0; i < own_clients().size(); ++i) stage.sends[0].append(data(i, chunk));
      for (std::size_t seat = 0; seat < clients_.size(); ++seat) {
        for (const int source : clients_[seat]) stage.receives[seat].append(output(source, chunk));
        stage.longest = std::max(stage.longest, stage.receives[seat].size());
      }
      co_await roundel::allgather(comm_.local(), stage);
      spread_.count();
    }
  }

 private:
  const std::vector<int>& own_clients() const { return clients_[hosts_.seat()]; }
  /// This host's place in a source's tree, which is laid out like a heap from the source's host on.
  int place_in_tree(int source) const {
    return (hosts_.host() - hosts_.host_of(source) + hosts_.count()) % hosts_.count();
  }
  Stream& stream_to(std::int64_t place, int source) const {
    const auto host = static_cast<int>((hosts_.host_of(source) + place) % hosts_.count());
    return comm_.stream(hosts_.agent(host, source), Flow::results);
  }
  Stretch output(int source, std::int64_t chunk) const {
    return Stretch::of(plan_.receives[source], chunk * window_, window_);
  }
  /// Where this agent has the data of its client of that index.
  Stretch data(std::size_t index, std::int64_t chunk) const {
    const int source = own_clients()[index];
    if (source == hosts_.self()) return Stretch::of(plan_.sends[0], chunk * window_, window_);
    const Stretch stretch = output(source, chunk);
    return slots_ ? slots_->at(chunk, static_cast<std::int64_t>(index) * window_, stretch.count)
                  : stretch;
  }

  Communicator& comm_;
  const Plan& plan_;
  int fan_out_;
  const HostMap& hosts_ = comm_.hosts();
  std::vector<std::vector<int>> clients_ = hosts_.clients();
  std::int64_t window_;
  std::int64_t chunks_;
  std::optional<Slots> slots_;
  std::byte* staging_in_;
  std::byte* staging_out_;
  Tally taken_in_;
  Tally passed_on_;
  Tally spread_;
};

}  // namespace

Task<> allgather(Communicator& comm, const Plan& plan, int fan_out) {
  Gather gather(comm, plan, fan_out);
  co_await together(gather.pass_on(), gather.take_in(), gather.spread_within());
}

}  // namespace roundel::hierarchical
