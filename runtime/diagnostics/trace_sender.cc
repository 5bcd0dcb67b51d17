#include "runtime/diagnostics/trace_sender.h"

#include "base/wire.h"
#include "runtime/diagnostics/trace_events.h"

namespace roundel {
namespace {

constexpr int kFirstClockReadings = 8;
constexpr std::size_t kLargestDelivery = 1 << 20;
constexpr std::chrono::seconds kAckTimeout{2};

}  // namespace

struct TraceSender::Run {
  MessageSocket& connection;
  int number;
  ClockOffset offset{};
  TimelineAck ack{};
};

Task<> TraceSender::serve(MessageSocket& connection, bool marks_cycles) {
  Run run{connection, ++latest_run_};
  trace_buffer_.start(marks_cycles);
  bool is_connected = true;
  for (int count = 0; count < kFirstClockReadings && is_connected; ++count) {
    is_connected = co_await deliver(run, "");
  }
  TraceEvents events(topology_);
  for (bool is_last = false; is_connected;) {
    const std::string text = events.format(trace_buffer_.take(), run.ack.origin - run.offset.get());
    is_connected = co_await deliver(run, text);
    if (is_last) break;
    // The collector may have finished an operation that is still running here.
    const std::int64_t end = run.ack.ends_after;
    is_last = is_finishing_ || (end >= 0 && recorder_.has_finished(end));
    const Clock::time_point next = after(kSendInterval);
    co_await until([&] { return is_finishing_ || !is_connected || reactor_.is_past(next); });
  }
  if (run.number == latest_run_) trace_buffer_.stop();
}

Task<bool> TraceSender::deliver(Run& run, std::string_view events) {
  const std::function<bool()> is_outdated = [&] { return run.number != latest_run_; };
  do {
    const std::string_view lines = events.substr(0, events.rfind('\n', kLargestDelivery) + 1);
    events.remove_prefix(lines.size());
    const Clock::time_point asked = Clock::now();
    run.connection.send(lines);
    const std::optional<std::string> reply = co_await receive_message(run.connection, is_outdated);
    if (!reply || is_outdated()) co_return false;
    run.ack = Reader(*reply).get<TimelineAck>();
    last_ack_ = Clock::now();
    run.offset.add(asked, run.ack.now, last_ack_);
  } while (!events.empty());
  co_return true;
}

// With ROUNDEL_TIMELINE, recording starts before rank 0 connects, so a short job must wait for it
// here.
Task<> TraceSender::finish() {
  is_finishing_ = true;
  last_ack_ = Clock::now();
  co_await until(
      [&] { return !trace_buffer_.is_running() || reactor_.is_past(last_ack_ + kAckTimeout); });
}

}  // namespace roundel
