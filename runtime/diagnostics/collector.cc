#include "runtime/diagnostics/collector.h"

#include "base/net/local_socket.h"
#include "base/wire.h"
#include "control/connect/side_connections.h"

namespace roundel {
namespace {

/// How long rank 0's program waits for ranks that have left, or are frozen.
constexpr std::chrono::seconds kTimeToRespond{2};
/// The same at the end, for ranks that still deliver.
constexpr Seconds kTimeToCatchUp{20};
/// How long a rank that is slow to answer is still let in, and how often it is looked for.
constexpr Seconds kTimeToJoin{60};
constexpr Seconds kJoiningBeat{0.01};

}  // namespace

void Collector::start(const std::string& path, std::int64_t most_bytes, bool marks_cycles) {
  if (recording_ && recording_->file.path() == path && recording_->marks_cycles == marks_cycles) {
    return;
  }
  stop();
  recording_ = std::make_shared<Recording>(
      Recording{TimelineFile(path, most_bytes, context_.topology), marks_cycles});
  reactor_.spawn_and_wait(call_ranks(recording_));
}

void Collector::stop() {
  if (recording_) reactor_.spawn_and_wait(wind_up(std::move(recording_)));
}

Task<> Collector::call_ranks(Shared recording) {
  const int size = context_.topology.size();
  SideConnections* const side_connections = context_.side_connections;
  for (int rank = 0; rank < size; ++rank) {
    if (rank > 0 && side_connections != nullptr) {
      side_connections->dial(rank);
    } else {
      reactor_.spawn(call_locally(recording, rank));
    }
  }
  if (side_connections != nullptr) reactor_.spawn(take_side_lines(recording));
  const Clock::time_point deadline = after(kTimeToRespond);
  co_await until([&] { return recording->answered >= size || reactor_.is_past(deadline); });
}

// A rank that is still starting has no socket yet.
Task<> Collector::call_locally(Shared recording, int rank) {
  const std::string name = debug_server_name(context_.topology, rank);
  for (const auto deadline = after(kTimeToJoin); !recording->is_over && Clock::now() < deadline;) {
    Socket socket = connect_locally(name);
    if (socket) {
      reactor_.spawn(collect(std::move(recording), std::move(socket)));
      co_return;
    }
    co_await reactor_.pause(kJoiningBeat);
  }
}

Task<> Collector::take_side_lines(Shared recording) {
  int missing = context_.topology.size() - 1;
  const Clock::time_point deadline = after(kTimeToJoin);
  while (missing > 0 && !recording->is_over && Clock::now() < deadline) {
    for (Socket& socket : context_.side_connections->take()) {
      reactor_.spawn(collect(recording, std::move(socket)));
      --missing;
    }
    co_await reactor_.pause(kJoiningBeat);
  }
}

Task<> Collector::collect(Shared recording, Socket socket) {
  TimelineFile& file = recording->file;
  MessageSocket line(reactor_, std::move(socket));
  line.say(recording->marks_cycles ? kTimelineWithCyclesCall : kTimelineCall);
  const std::function<bool()> is_unwanted = [&] { return recording->is_over || file.is_full(); };
  std::optional<std::string> events = co_await hear(line, is_unwanted);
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
    line.say(Writer().put(Receipt{Clock::now(), file.origin(), recording->ends_after}).view());
    events = co_await hear(line, is_unwanted);
  }
  ++recording->gone;
}

Task<> Collector::wind_up(Shared recording) {
  recording->ends_after = recorder_.world_sequence();
  recording->last_events = Clock::now();
  const Clock::time_point deadline = after(kTimeToCatchUp);
  co_await until([&] {
    return recording->gone == recording->answered ||
           reactor_.is_past(std::min(deadline, recording->last_events + kTimeToRespond));
  });
  recording->is_over = true;
  if (const int missing = context_.topology.size() - recording->gone; missing > 0) {
    context_.log(LogLevel::warning, "the timeline {} is incomplete: {} of the ranks did not answer",
                 recording->file.path(), missing);
  }
}

}  // namespace roundel
