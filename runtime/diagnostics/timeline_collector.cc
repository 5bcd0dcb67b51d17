#include "runtime/diagnostics/timeline_collector.h"

#include "base/net/local_socket.h"
#include "base/wire.h"
#include "control/connect/side_connections.h"

namespace roundel {
namespace {

/// How long rank 0's program waits for ranks that have left, or are frozen.
constexpr std::chrono::seconds kTimeToRespond{2};
/// How long it waits at the end for ranks that are still sending events.
constexpr Seconds kTimeToCatchUp{20};
/// How long a slow rank can still connect, and how often the collector checks for it.
constexpr Seconds kTimeToConnect{60};
constexpr Seconds kConnectInterval{0.01};

}  // namespace

void TimelineCollector::start(const std::string& path, std::int64_t most_bytes, bool marks_cycles) {
  if (recording_ && recording_->file.path() == path && recording_->marks_cycles == marks_cycles) {
    return;
  }
  stop();
  recording_ = std::make_shared<Recording>(
      Recording{TimelineFile(path, most_bytes, context_.topology), marks_cycles});
  reactor_.spawn_and_wait(connect_to_ranks(recording_));
}

void TimelineCollector::stop() {
  if (recording_) reactor_.spawn_and_wait(finish(std::move(recording_)));
}

Task<> TimelineCollector::connect_to_ranks(Shared recording) {
  const int size = context_.topology.size();
  SideConnections* const side_connections = context_.side_connections;
  for (int rank = 0; rank < size; ++rank) {
    if (rank > 0 && side_connections != nullptr) {
      side_connections->dial(rank);
    } else {
      reactor_.spawn(connect_to_local_rank(recording, rank));
    }
  }
  if (side_connections != nullptr) reactor_.spawn(accept_side_connections(recording));
  const Clock::time_point deadline = after(kTimeToRespond);
  co_await until([&] { return recording->answered >= size || reactor_.is_past(deadline); });
}

// A rank that is still starting has no socket yet.
Task<> TimelineCollector::connect_to_local_rank(Shared recording, int rank) {
  const std::string name = debug_server_name(context_.topology, rank);
  for (const auto deadline = after(kTimeToConnect);
       !recording->is_over && Clock::now() < deadline;) {
    Socket socket = connect_locally(name);
    if (socket) {
      reactor_.spawn(collect(std::move(recording), std::move(socket)));
      co_return;
    }
    co_await reactor_.pause(kConnectInterval);
  }
}

Task<> TimelineCollector::accept_side_connections(Shared recording) {
  int missing = context_.topology.size() - 1;
  const Clock::time_point deadline = after(kTimeToConnect);
  while (missing > 0 && !recording->is_over && Clock::now() < deadline) {
    for (Socket& socket : context_.side_connections->take()) {
      reactor_.spawn(collect(recording, std::move(socket)));
      --missing;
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
