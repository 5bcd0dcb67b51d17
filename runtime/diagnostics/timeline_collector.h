#pragma once

#include <memory>
#include <string>

#include "runtime/diagnostics/context.h"
#include "runtime/diagnostics/debug_protocol.h"
#include "runtime/diagnostics/recorder.h"
#include "runtime/diagnostics/timeline_file.h"
#include "runtime/diagnostics/trace_buffer.h"

namespace roundel {

/// Connects to every rank's `TraceSender`, and writes their events to a timeline. Rank 0 does that
/// for the program, and any rank for `roundel timeline`. The work runs on the reactor.
class TimelineCollector {
 public:
  TimelineCollector(Reactor& reactor, const DiagnosticsContext& context, const Recorder& recorder,
                    const TraceBuffer& trace_buffer)
      : reactor_(reactor), context_(context), recorder_(recorder), trace_buffer_(trace_buffer) {}

  /// Stops any earlier timeline. Returns when all ranks are recording, or after a timeout. Only
  /// one thread at a time may call `start` or `stop`.
  void start(const std::string& path, bool marks_cycles);
  /// Returns when all events so far are in the file, or after a timeout.
  void stop();
  /// Records for `roundel timeline`, whose first message is the path and whose second ends the
  /// recording. Each gets a reply, which is JSON and may hold an "error".
  Task<> serve(MessageSocket& client);

 private:
  struct Recording {
    TimelineFile file;
    bool marks_cycles;
    /// How many ranks have answered, and how many of those have disconnected.
    int answered = 0;
    int disconnected = 0;
    std::int64_t ends_after = -1;
    Clock::time_point last_events{};
    bool is_over = false;
  };
  using Shared = std::shared_ptr<Recording>;

  Shared create_file(const std::string& path, bool marks_cycles) const;
  Task<> connect_to_ranks(Shared recording);
  Task<> connect_to_rank(Shared recording, int rank);
  Task<> collect(Shared recording, Socket socket);
  Task<> finish(Shared recording);

  Reactor& reactor_;
  const DiagnosticsContext& context_;
  const Recorder& recorder_;
  const TraceBuffer& trace_buffer_;
  /// The program's timeline.
  Shared recording_;
};

}  // namespace roundel
