#include "runtime/diagnostics/timeline_collector.h"

#include "base/errors.h"
#include "base/wire.h"
#include "runtime/diagnostics/json_text.h"

namespace roundel {
namespace {

/// How long the collector waits for ranks that have left, or are frozen.
constexpr std::chrono::seconds kTimeToRespond{2};
/// How long it waits at the end for ranks that are still sending events.
constexpr Seconds kTimeToCatchUp{20};
/// How long a slow rank can still connect, and how often the collector tries it.
constexpr Seconds kTimeToConnect{60};
constexpr Seconds kConnectInterval{0.05};

}  // namespace

void TimelineCollector::start(const std::string& path, bool marks_cycles) {
  if (recording_ && recording_->file.path() == path && recording_->marks_cycles == marks_cycles) {
    return;
  }
  stop();
  recording_ = create_file(path, marks_cycles);
  reactor_.spawn_and_wait(connect_to_ranks(recording_));
}

void TimelineCollector::stop() {
  if (recording_) reactor_.spawn_and_wait(finish(std::move(recording_)));
}

Task<> TimelineCollector::serve(MessageSocket& client) {
  const std::function<bool()> never = [] { return false; };
  const std::optional<std::string> path = co_await receive_message(client, never);
  if (!path) co_return;
  Shared recording;
  try {
    // A rank sends its events to one collector, and the other's file would end here.
    if (trace_buffer_.is_running()) reject("the job is already recording a timeline");
    recording = create_file(*path, false);
  } catch (const Error& error) {
    client.send(fmt::format(R"({{"error":{}}})", json_text(error.what())));
  }
  if (!recording) co_return;
  co_await connect_to_ranks(recording);
  client.send("{}");
  co_await receive_message(client, never);
  co_await finish(recording);
  client.send("{}");
}

TimelineCollector::Shared TimelineCollector::create_file(const std::string& path,
                                                         bool marks_cycles) const {
  return std::make_shared<Recording>(Recording{
      TimelineFile(path, context_.settings.timeline_bytes, context_.topology), marks_cycles});
}

Task<> TimelineCollector::connect_to_ranks(Shared recording) {
  const int size = context_.topology.size();
  for (int rank = 0; rank < size; ++rank) reactor_.spawn(connect_to_rank(recording, rank));
  const Clock::time_point deadline = after(kTimeToRespond);
  co_await until([&] { return recording->answered >= size || reactor_.is_past(deadline); });
}

// A rank that is still starting has no socket yet.
Task<> TimelineCollector::connect_to_rank(Shared recording, int rank) {
  const Clock::time_point deadline = after(kTimeToConnect);
  const std::function<bool()> has_expired = [&] {
    return recording->is_over || Clock::now() >= deadline;
  };
  while (!has_expired()) {
    Socket socket = co_await connect_to_debug_server(reactor_, context_, rank, has_expired);
    if (socket) {
      co_await collect(recording, std::move(socket));
      co_return;
    }
    co_await reactor_.pause(kConnectInterval);
  }
}

Task<> TimelineCollector::collect(Shared recording, Socket socket) {
  TimelineFile& file = recording->file;
  MessageSocket connection(reactor_, std::move(socket));
  connection.send(recording->marks_cycles ? kTimelineWithCyclesRequest : kTimelineRequest);
  const std::function<bool()> is_unwanted = [&] { return recording->is_over || file.is_full(); };
  std::optional<std::string> events = co_await receive_message(connection, is_unwanted);
  ++recording->answered;
  while (events && !is_unwanted()) {
    if (!events->empty()) recording->last_events = Clock::now();
    try {
      file.append(*events);
      if (file.is_full()) {
        context_.log(LogLevel::warning,
                     "the timeline {} ends here: it has reached ROUNDEL_TIMELINE_BYTES",
                     file.path());
      }
    } catch (const Error& error) {
      context_.log(LogLevel::warning, "{}", error.what());
    }
    connection.send(
        Writer().put(TimelineAck{Clock::now(), file.origin(), recording->ends_after}).view());
    events = co_await receive_message(connection, is_unwanted);
  }
  ++recording->disconnected;
}

Task<> TimelineCollector::finish(Shared recording) {
  recording->ends_after = recorder_.world_sequence();
  recording->last_events = Clock::now();
  const Clock::time_point deadline = after(kTimeToCatchUp);
  co_await until([&] {
    return recording->disconnected == recording->answered ||
           reactor_.is_past(std::min(deadline, recording->last_events + kTimeToRespond));
  });
  recording->is_over = true;
  if (const int missing = context_.topology.size() - recording->disconnected; missing > 0) {
    context_.log(LogLevel::warning, "the timeline {} is incomplete: {} of the ranks did not answer",
                 recording->file.path(), missing);
  }
}

}  // namespace roundel
