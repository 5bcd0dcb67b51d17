// The `int8` allreduce: like `direct`, but data crosses hosts as blocks of int8. Chunk c is window
// c of every share (block_shares.h).
//
// Each host quantizes a block exactly once, on the member with the same local rank as the block's
// owner. Other hosts quantize their partial and send it to the owner. The owner adds those to its
// own unquantized partial, and quantizes the total. So one residual per scalar is enough.
#include <optional>

#include "collectives/hierarchical/algorithms.h"
#include "collectives/hierarchical/arithmetic.h"
#include "collectives/hierarchical/block_shares.h"
#include "collectives/hierarchical/pipeline.h"
#include "collectives/hierarchical/transfer_group.h"
#include "collectives/kernels/quantize.h"
#include "collectives/local/algorithms.h"
#include "collectives/nan_report.h"

namespace roundel::hierarchical {
namespace {

class Quantized {
 public:
  Quantized(Communicator& comm, const Plan& plan) : comm_(comm), plan_(plan) {
    if (!arithmetic_.has_nothing_to_reduce()) {
      slots_.emplace(comm, plan, is_active() ? hosts_.count() * window_ : 0);
    }
  }

  bool is_active() const { return hosts_.local_rank() < hosts_.fewest(); }

  /// The stages within the host, in float32.
  Task<> run_local_stages() {
    const std::int64_t lag = std::min(kPipelineDepth, chunks_);
    for (std::int64_t next = 0; next < chunks_ + lag; ++next) {
      if (is_active()) co_await results_ready_.wait_for(next - lag);
      if (slots_ && next >= lag) co_await local_allgather(next - lag);
      if (slots_ && next < chunks_ && contributes_) co_await local_reducescatter(next);
      partials_ready_.increment();
    }
  }

  /// Sends each owner this host's partial of its share.
  Task<> send_partials() {
    std::byte* outboxes = borrow_messages();
    TransferGroup transfers;
    for (std::int64_t chunk = 0; chunk < chunks_ && contributes_; ++chunk) {
      co_await partials_ready_.wait_for(chunk);
      for (const int host : others_) {
        std::byte* outbox = message_of(outboxes, host);
        const std::int64_t bytes = for_each_run(chunk, host, [&](const Run& run) {
          quantize({.values = partial(run), .feedback = run.feedback, .encoded = outbox + run.at},
                   run.positions.count);
        });
        transfers.send(stream(host, Flow::inputs)).add(outbox, bytes);
      }
      co_await transfers.complete();
    }
  }

  /// Sums this host's share, and sends the result to all other hosts.
  Task<> reduce_own_share() {
    std::byte* messages = borrow_messages();
    TransferGroup transfers;
    for (std::int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const std::int64_t bytes = encoded_size(chunk, hosts_.host());
      for (const int host : others_) {
        if (!arithmetic_.contributes(host)) continue;
        transfers.receive(stream(host, Flow::inputs)).add(message_of(messages, host), bytes);
      }
      co_await transfers.complete();
      co_await partials_ready_.wait_for(chunk);
      for_each_run(chunk, hosts_.host(), [&](const Run& run) { sum(run, messages); });
      summed_.increment();
      for (const int host : others_) {
        transfers.send(stream(host, Flow::results)).add(message_of(messages, hosts_.host()), bytes);
      }
      co_await transfers.complete();
    }
  }

  /// Receives the results of the other shares. None can arrive before the partial that it
  /// overwrites has been sent.
  Task<> receive_results() {
    std::byte* inboxes = borrow_messages();
    TransferGroup transfers;
    for (std::int64_t chunk = 0; chunk < chunks_; ++chunk) {
      co_await partials_ready_.wait_for(chunk);
      for (const int host : others_) {
        transfers.receive(stream(host, Flow::results))
            .add(message_of(inboxes, host), encoded_size(chunk, host));
      }
      co_await transfers.complete();
      for (const int host : others_) {
        for_each_run(chunk, host, [&](const Run& run) {
          write_result(run, [&](std::byte* floats) {
            dequantize(message_of(inboxes, host) + run.at, run.positions.count, floats);
          });
        });
      }
      co_await summed_.wait_for(chunk);
      results_ready_.increment();
    }
  }

 private:
  /// Consecutive blocks of one tensor, on this rank's rail.
  struct Run {
    /// Its positions in the share's inputs.
    SequenceRange positions;
    SequenceRange partial;
    SequenceRange result;
    Feedback feedback;
    /// The offset of its encoded bytes in the chunk's message.
    std::int64_t at;
  };

  /// Visits each run in a chunk of the share that `host` owns. Returns the size of their message.
  template <class Visit>
  std::int64_t for_each_run(std::int64_t chunk, int host, Visit visit) const {
    const BlockShares::Share& share = shares_.of(host, hosts_.local_rank());
    const std::int64_t start = chunk * window_;
    std::int64_t bytes = 0;
    share.inputs.for_each(start, window_, [&](const Piece& piece, auto position, auto count) {
      const SequenceRange positions{&share.inputs, position, count};
      Run run{positions,
              positions,
              {&share.outputs, position, count},
              share.feedback_at(piece, position),
              bytes};
      if (slots_) {
        run.partial = run.result = slots_->at(chunk, (host * window_) + position - start, count);
      }
      visit(run);
      bytes += encoded_bytes(count);
    });
    return bytes;
  }

  std::int64_t encoded_size(std::int64_t chunk, int host) const {
    return for_each_run(chunk, host, [](const Run&) {});
  }

  /// Null if all members on this host have called join().
  const std::byte* partial(const Run& run) const {
    if (!contributes_) return nullptr;
    const auto& [sequence, start, count] = run.partial;
    const std::byte* values = view_of(*sequence, start, count, scratch_);
    // With slots, the local reducescatter has already checked the inputs.
    if (plan_.nan_report != nullptr && !slots_)
      inspect_input(plan_, run.positions, values, hosts_.self());
    return values;
  }

  /// Has `produce(floats)` write a run's result, directly into the output if that is contiguous.
  template <class Produce>
  void write_result(const Run& run, Produce produce) const {
    std::byte* direct = run.result.sequence->address(run.result.start, run.result.count);
    produce(direct != nullptr ? direct : scratch_);
    if (direct == nullptr) run.result.write(scratch_);
  }

  /// Adds the other hosts' messages to this host's partial, and encodes the total as its message.
  void sum(const Run& run, std::byte* messages) {
    addends_.clear();
    for (int host = 0; host < hosts_.count(); ++host) {
      if (host == hosts_.host() || !arithmetic_.contributes(host)) continue;
      addends_.push_back(message_of(messages, host) + run.at);
    }
    const auto [op, prescale, postscale, ranks] = plan_.reduction;
    const auto scale = static_cast<float>(op == ReduceOp::average ? postscale / ranks : postscale);
    std::byte* encoded = message_of(messages, hosts_.host()) + run.at;
    write_result(run, [&](std::byte* floats) {
      quantize({partial(run), run.feedback, addends_, scale, encoded, floats}, run.positions.count);
      if (plan_.nan_report != nullptr) inspect_result(plan_, run.positions, floats);
    });
  }

  /// Builds the sequences of a local stage: one of the tensors for each local rank, and one of this
  /// rank's slot.
  void lay_out(std::int64_t chunk, Sequence BlockShares::Share::* side,
               std::vector<Sequence>& by_local_rank, Sequence& slot) {
    for (int host = 0; host < hosts_.count(); ++host) {
      for (int local_rank = 0; local_rank < hosts_.fewest(); ++local_rank) {
        by_local_rank[local_rank].append(
            SequenceRange::of(shares_.of(host, local_rank).*side, chunk * window_, window_));
        stage_.longest = std::max(stage_.longest, by_local_rank[local_rank].size());
      }
      if (is_active()) for_each_run(chunk, host, [&](const Run& run) { slot.append(run.result); });
    }
  }

  Task<> local_reducescatter(std::int64_t chunk) {
    reset_stage(stage_, Pattern::reducescatter, comm_, plan_);
    lay_out(chunk, &BlockShares::Share::inputs, stage_.sends, stage_.receives[0]);
    stage_.reduction = arithmetic_.local_reduction();
    stage_.absent = arithmetic_.absent_local_ranks();
    return roundel::reducescatter(comm_.local(), stage_);
  }

  Task<> local_allgather(std::int64_t chunk) {
    reset_stage(stage_, Pattern::allgather, comm_, plan_);
    lay_out(chunk, &BlockShares::Share::outputs, stage_.receives, stage_.sends[0]);
    return roundel::allgather(comm_.local(), stage_);
  }

  Stream& stream(int host, Flow flow) {
    return comm_.stream(hosts_.on(host)[hosts_.local_rank()], flow);
  }
  /// Room for one message for each host.
  std::byte* borrow_messages() {
    return comm_.borrow_scratch(hosts_.count() * encoded_bytes(window_));
  }
  std::byte* message_of(std::byte* messages, int host) const {
    return messages + (host * encoded_bytes(window_));
  }

  Communicator& comm_;
  const Plan& plan_;
  const HostMap& hosts_ = comm_.hosts();
  std::vector<int> others_ = hosts_.others();
  HostArithmetic arithmetic_{hosts_, plan_};
  bool contributes_ = arithmetic_.contributes(hosts_.host());
  BlockShares shares_{plan_, hosts_.count(), hosts_.fewest()};
  std::int64_t window_ =
      round_up(part_size(comm_, plan_, hosts_.count(), shares_.longest()), kBlockScalars);
  std::int64_t chunks_ = ceil_div(shares_.longest(), window_);
  /// Holds one run of a strided tensor. It is never in use across a co_await.
  std::byte* scratch_ = comm_.borrow_scratch(plan_.bytes(window_));
  std::optional<ChunkSlots> slots_;
  Plan stage_;
  std::vector<const std::byte*> addends_;
  ChunkCounter partials_ready_;
  ChunkCounter summed_;
  ChunkCounter results_ready_;
};

}  // namespace

Task<> allreduce_quantized(Communicator& comm, const Plan& plan) {
  Quantized stages(comm, plan);
  if (stages.is_active()) {
    co_await together(stages.run_local_stages(), stages.send_partials(), stages.reduce_own_share(),
                      stages.receive_results());
  } else {
    co_await stages.run_local_stages();
  }
}

}  // namespace roundel::hierarchical
