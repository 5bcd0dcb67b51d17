#include "runtime/diagnostics/trace_sender.h"

#include "base/wire.h"
#include "runtime/diagnostics/trace_events.h"

namespace roundel {
namespace {

constexpr int kFirstClockReadings = 8;
constexpr std::size_t kLargestDelivery = 1 << 20;
constexpr std::chrono::seconds kTimeToBeHeard{2};

}  // namespace

struct TraceSender::Run {
  MessageSocket& line;
  int number;
  ClockOffset offset{};
  Receipt receipt{};
};

Task<> TraceSender::serve(MessageSocket& line, bool marks_cycles) {
  Run run{line, ++latest_run_};
  trace_buffer_.start(marks_cycles);
  bool is_heard = true;
  for (int count = 0; count < kFirstClockReadings && is_heard; ++count) {
    is_heard = co_await deliver(run, "");
  }
  TraceEvents events(topology_);
  for (bool is_last = false; is_heard;) {
    const std::string text =
        events.format(trace_buffer_.take(), run.receipt.origin - run.offset.get());
    is_heard = co_await deliver(run, text);
    if (is_last) break;
    // Rank 0 may be through with an operation that is still running here.
    const std::int64_t end = run.receipt.ends_after;
    is_last = is_finishing_ || (end >= 0 && recorder_.has_finished(end));
    const Clock::time_point next = after(kBeat);
    co_await until([&] { return is_finishing_ || !is_heard || reactor_.is_past(next); });
  }
  if (run.number == latest_run_) trace_buffer_.stop();
}

Task<bool> TraceSender::deliver(Run& run, std::string_view events) {
  const std::function<bool()> is_outdated = [&] { return run.number != latest_run_; };
  do {
    const std::string_view lines = events.substr(0, events.rfind('\n', kLargestDelivery) + 1);
    events.remove_prefix(lines.size());
    const Clock::time_point asked = Clock::now();
    run.line.say(lines);
    const std::optional<std::string> reply = co_await hear(run.line, is_outdated);
    if (!reply || is_outdated()) co_return false;
    run.receipt = Reader(*reply).get<Receipt>();
    last_receipt_ = Clock::now();
    run.offset.add(asked, run.receipt.now, last_receipt_);
  } while (!events.empty());
  co_return true;
}

// ROUNDEL_TIMELINE starts the tape before rank 0 calls, which a short job must wait for.
Task<> TraceSender::finish() {
  is_finishing_ = true;
  last_receipt_ = Clock::now();
  co_await until([&] {
    return !trace_buffer_.is_running() || reactor_.is_past(last_receipt_ + kTimeToBeHeard);
  });
}

}  // namespace roundel
