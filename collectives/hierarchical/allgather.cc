// Allgather and broadcast across hosts.
//
// A *source* is a member that has data to send. On every host, the source's relay receives that
// data, forwards it down a tree of hosts, and shares it with the rest of its host. A slot holds one
// window for each of the relay's clients.
#include "collectives/hierarchical/algorithms.h"
#include "collectives/hierarchical/pipeline.h"
#include "collectives/hierarchical/transfer_group.h"
#include "collectives/local/algorithms.h"

namespace roundel::hierarchical {
namespace {

/// Data is forwarded only if there is a single source, since two sources would share a stream.
class Allgather {
 public:
  Allgather(Communicator& comm, const Plan& plan, int fan_out)
      : comm_(comm), plan_(plan), fan_out_(fan_out) {
    std::size_t sources = 0;
    for (std::vector<int>& clients : clients_) {
      std::erase_if(clients, [&](int member) { return plan.receives[member].size() == 0; });
      sources += clients.size();
    }
    window_ = part_size(comm, plan, sources == 1 ? 1 : hosts_.max_clients(), plan.longest);
    chunks_ = ceil_div(plan.longest, window_);
    const std::int64_t slot_size = std::ssize(own_clients()) * window_;
    // This rank may have no output, so it can do without slots only if it serves no other rank.
    const bool forwards = sources == 1 && fan_out < hosts_.count() - 1;
    if (hosts_.here().size() > 1 || forwards) slots_.emplace(comm, plan, slot_size);
    staging_in_ = comm.borrow_scratch(plan.bytes(slot_size));
    staging_out_ = comm.borrow_scratch(plan.bytes(slot_size));
  }

  Task<> receive() {
    TransferGroup transfers;
    for (std::int64_t chunk = 0; chunk < chunks_; ++chunk) {
      co_await forwarded_.wait_for(chunk - kPipelineDepth);
      co_await gathered_.wait_for(chunk - kPipelineDepth);
      for (std::int64_t i = 0; i < std::ssize(own_clients()); ++i) {
        const int source = own_clients()[i];
        if (source == hosts_.self()) continue;
        transfers.receive(stream_to((index_in_tree(source) - 1) / fan_out_, source), data(i, chunk),
                          staging_in_ + plan_.bytes(i * window_));
      }
      co_await transfers.complete();
      received_.increment();
    }
  }

  Task<> forward() {
    TransferGroup transfers;
    for (std::int64_t chunk = 0; chunk < chunks_; ++chunk) {
      for (std::int64_t i = 0; i < std::ssize(own_clients()); ++i) {
        const int source = own_clients()[i];
        const std::int64_t first = (std::int64_t{index_in_tree(source)} * fan_out_) + 1;
        const std::int64_t end = std::min<std::int64_t>(first + fan_out_, hosts_.count());
        if (first < end && source != hosts_.self()) co_await received_.wait_for(chunk);
        for (std::int64_t child = first; child < end; ++child) {
          transfers.send(stream_to(child, source), data(i, chunk),
                         staging_out_ + plan_.bytes(i * window_));
        }
      }
      co_await transfers.complete();
      forwarded_.increment();
    }
  }

  Task<> local_allgather() {
    Plan stage;
    for (std::int64_t chunk = 0; chunk < chunks_; ++chunk) {
      co_await received_.wait_for(chunk);
      reset_stage(stage, Pattern::allgather, comm_, plan_);
      for (std::size_t i = 0; i < own_clients().size(); ++i) stage.sends[0].append(data(i, chunk));
      for (std::size_t local_rank = 0; local_rank < clients_.size(); ++local_rank) {
        for (const int source : clients_[local_rank])
          stage.receives[local_rank].append(output(source, chunk));
        stage.longest = std::max(stage.longest, stage.receives[local_rank].size());
      }
      co_await roundel::allgather(comm_.local(), stage);
      gathered_.increment();
    }
  }

 private:
  const std::vector<int>& own_clients() const { return clients_[hosts_.local_rank()]; }
  /// This host's index in a source's tree, which is numbered like a heap with that source's host as
  /// its root.
  int index_in_tree(int source) const {
    return (hosts_.host() - hosts_.host_of(source) + hosts_.count()) % hosts_.count();
  }
  Stream& stream_to(std::int64_t index, int source) const {
    const auto host = static_cast<int>((hosts_.host_of(source) + index) % hosts_.count());
    return comm_.stream(hosts_.relay(host, source), Flow::results);
  }
  SequenceRange output(int source, std::int64_t chunk) const {
    return SequenceRange::of(plan_.receives[source], chunk * window_, window_);
  }
  /// Where this relay holds the data of its client number `index`.
  SequenceRange data(std::size_t index, std::int64_t chunk) const {
    const int source = own_clients()[index];
    if (source == hosts_.self()) return SequenceRange::of(plan_.sends[0], chunk * window_, window_);
    const SequenceRange range = output(source, chunk);
    return slots_ ? slots_->at(chunk, static_cast<std::int64_t>(index) * window_, range.count)
                  : range;
  }

  Communicator& comm_;
  const Plan& plan_;
  int fan_out_;
  const HostMap& hosts_ = comm_.hosts();
  std::vector<std::vector<int>> clients_ = hosts_.clients();
  std::int64_t window_;
  std::int64_t chunks_;
  std::optional<ChunkSlots> slots_;
  std::byte* staging_in_;
  std::byte* staging_out_;
  ChunkCounter received_;
  ChunkCounter forwarded_;
  ChunkCounter gathered_;
};

}  // namespace

Task<> allgather(Communicator& comm, const Plan& plan, int fan_out) {
  Allgather stages(comm, plan, fan_out);
  co_await together(stages.forward(), stages.receive(), stages.local_allgather());
}

}  // namespace roundel::hierarchical
