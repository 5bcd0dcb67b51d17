// An allreduce that crosses between hosts as int8. Chunk c is the c-th window of every share.
//
// A block is rounded once on each host, by the member in its owner's seat. Elsewhere that is the
// host's partial, on its way to the owner. The owner adds those to its own partial as it is, and
// rounds the total. So one residual for each scalar serves both roundings.
#include <optional>

#include "collectives/hierarchical/algorithms.h"
#include "collectives/hierarchical/arithmetic.h"
#include "collectives/hierarchical/block_shares.h"
#include "collectives/hierarchical/stages.h"
#include "collectives/hierarchical/traffic.h"
#include "collectives/inspection.h"
#include "collectives/kernels/quantize.h"
#include "collectives/local/algorithms.h"

namespace roundel::hierarchical {
namespace {

class Quantized {
 public:
  Quantized(Communicator& comm, const Plan& plan) : comm_(comm), plan_(plan) {
    if (!arithmetic_.has_nothing_to_reduce()) {
      slots_.emplace(comm, plan, carries() ? hosts_.count() * window_ : 0);
    }
  }

  bool carries() const { return hosts_.seat() < hosts_.fewest(); }

  /// The stages within the host, in float32.
  Task<> serve_host() {
    const std::int64_t lag = std::min(kChunksUnderWay, chunks_);
    for (std::int64_t next = 0; next < chunks_ + lag; ++next) {
      if (carries()) co_await delivered_.passes(next - lag);
      if (slots_ && next >= lag) co_await spread_within(next - lag);
      if (slots_ && next < chunks_ && contributes_) co_await reduce_within(next);
      supplied_.count();
    }
  }

  /// Sends each owner this host's partial of its share.
  Task<> offer() {
    std::byte* outboxes = borrow_boxes();
    Traffic traffic;
    for (std::int64_t chunk = 0; chunk < chunks_ && contributes_; ++chunk) {
      co_await supplied_.passes(chunk);
      for (const int host : others_) {
        std::byte* outbox = box(outboxes, host);
        const std::int64_t bytes = for_each_run(chunk, host, [&](const Run& run) {
          quantize({.values = partial(run), .feedback = run.feedback, .encoded = outbox + run.at},
                   run.place.count);
        });
        traffic.send(stream(host, Flow::inputs)).add(outbox, bytes);
      }
      co_await traffic.complete();
    }
  }

  /// Sums the own share, and sends everyone the result.
  Task<> own() {
    std::byte* boxes = borrow_boxes();
    Traffic traffic;
    for (std::int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const std::int64_t bytes = encoded_size(chunk, hosts_.host());
      for (const int host : others_) {
        if (!arithmetic_.contributes(host)) continue;
        traffic.receive(stream(host, Flow::inputs)).add(box(boxes, host), bytes);
      }
      co_await traffic.complete();
      co_await supplied_.passes(chunk);
      for_each_run(chunk, hosts_.host(), [&](const Run& run) { sum(run, boxes); });
      summed_.count();
      for (const int host : others_) {
        traffic.send(stream(host, Flow::results)).add(box(boxes, hosts_.host()), bytes);
      }
      co_await traffic.complete();
    }
  }

  /// Takes in the other shares' results. None can come before the partial that it replaces is sent.
  Task<> collect() {
    std::byte* inboxes = borrow_boxes();
    Traffic traffic;
    for (std::int64_t chunk = 0; chunk < chunks_; ++chunk) {
      co_await supplied_.passes(chunk);
      for (const int host : others_) {
        traffic.receive(stream(host, Flow::results))
            .add(box(inboxes, host), encoded_size(chunk, host));
      }
      co_await traffic.complete();
      for (const int host : others_) {
        for_each_run(chunk, host, [&](const Run& run) {
          deliver(run, [&](std::byte* floats) {
            dequantize(box(inboxes, host) + run.at, run.place.count, floats);
          });
        });
      }
      co_await summed_.passes(chunk);
      delivered_.count();
    }
  }

 private:
  /// Consecutive blocks of one tensor, on this rank's rail.
  struct Run {
    /// Among the share's inputs.
    Stretch place;
    Stretch partial;
    Stretch result;
    Feedback feedback;
    /// Where its bytes begin in the window's message.
    std::int64_t at;
  };

  /// Goes through a chunk of the share that `host` owns, and returns the size of its message.
  template <class Visit>
  std::int64_t for_each_run(std::int64_t chunk, int host, Visit visit) const {
    const BlockShares::Share& share = shares_.of(host, hosts_.seat());
    const std::int64_t start = chunk * window_;
    std::int64_t bytes = 0;
    share.inputs.for_each(start, window_, [&](const Piece& piece, auto position, auto count) {
      const Stretch place{&share.inputs, position, count};
      Run run{place,
              place,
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

  /// Null if all members here have joined.
  const std::byte* partial(const Run& run) const {
    if (!contributes_) return nullptr;
    const auto& [sequence, start, count] = run.partial;
    const std::byte* values = view_of(*sequence, start, count, scratch_);
    // With slots, the stage that filled them has looked.
    if (plan_.findings != nullptr && !slots_)
      inspect_input(plan_, run.place, values, hosts_.self());
    return values;
  }

  /// Has `produce(floats)` write a run's result, straight to its place if it can.
  template <class Produce>
  void deliver(const Run& run, Produce produce) const {
    std::byte* direct = run.result.sequence->address(run.result.start, run.result.count);
    produce(direct != nullptr ? direct : scratch_);
    if (direct == nullptr) run.result.write(scratch_);
  }

  /// From the other hosts' boxes into this host's.
  void sum(const Run& run, std::byte* boxes) {
    addends_.clear();
    for (int host = 0; host < hosts_.count(); ++host) {
      if (host == hosts_.host() || !arithmetic_.contributes(host)) continue;
      addends_.push_back(box(boxes, host) + run.at);
    }
    const auto [op, prescale, postscale, ranks] = plan_.reduction;
    const auto scale = static_cast<float>(op == ReduceOp::average ? postscale / ranks : postscale);
    std::byte* encoded = box(boxes, hosts_.host()) + run.at;
    deliver(run, [&](std::byte* floats) {
      quantize({partial(run), run.feedback, addends_, scale, encoded, floats}, run.place.count);
      if (plan_.findings != nullptr) inspect_result(plan_, run.place, floats);
    });
  }

  /// Fills in a stage between the tensors, by seat, and this rank's slot.
  void lay_out(std::int64_t chunk, Sequence BlockShares::Share::* side,
               std::vector<Sequence>& by_seat, Sequence& slot) {
    for (int host = 0; host < hosts_.count(); ++host) {
      for (int seat = 0; seat < hosts_.fewest(); ++seat) {
        by_seat[seat].append(Stretch::of(shares_.of(host, seat).*side, chunk * window_, window_));
        stage_.longest = std::max(stage_.longest, by_seat[seat].size());
      }
      if (carries()) for_each_run(chunk, host, [&](const Run& run) { slot.append(run.result); });
    }
  }

  Task<> reduce_within(std::int64_t chunk) {
    reset_stage(stage_, Pattern::reducescatter, comm_, plan_);
    lay_out(chunk, &BlockShares::Share::inputs, stage_.sends, stage_.receives[0]);
    stage_.reduction = arithmetic_.local_reduction();
    stage_.absent = arithmetic_.absent_seats();
    return roundel::reducescatter(comm_.local(), stage_);
  }

  Task<> spread_within(std::int64_t chunk) {
    reset_stage(stage_, Pattern::allgather, comm_, plan_);
    lay_out(chunk, &BlockShares::Share::outputs, stage_.receives, stage_.sends[0]);
    return roundel::allgather(comm_.local(), stage_);
  }

  Stream& stream(int host, Flow flow) { return comm_.stream(hosts_.on(host)[hosts_.seat()], flow); }
  /// Room for one message for each host.
  std::byte* borrow_boxes() { return comm_.borrow(hosts_.count() * encoded_bytes(window_)); }
  std::byte* box(std::byte* boxes, int host) const {
    return boxes + (host * encoded_bytes(window_));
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
  /// For one run of a strided tensor. Nothing stays in it across a wait.
  std::byte* scratch_ = comm_.borrow(plan_.bytes(window_));
  std::optional<Slots> slots_;
  Plan stage_;
  std::vector<const std::byte*> addends_;
  Tally supplied_;
  Tally summed_;
  Tally delivered_;
};

}  // namespace

Task<> allreduce_quantized(Communicator& comm, const Plan& plan) {
  Quantized stages(comm, plan);
  if (stages.carries()) {
    co_await together(stages.serve_host(), stages.offer(), stages.own(), stages.collect());
  } else {
    co_await stages.serve_host();
  }
}

}  // namespace roundel::hierarchical
