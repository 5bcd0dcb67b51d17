#pragma once

#include <memory>
#include <string>

#include "runtime/diagnostics/context.h"
#include "runtime/diagnostics/debug_protocol.h"
#include "runtime/diagnostics/recorder.h"
#include "runtime/diagnostics/timeline_file.h"

namespace roundel {

/// Rank 0's side of a timeline: it connects to every rank's `TraceSender`, and writes their events
/// to the file. Only one thread at a time may start or stop it. The work runs on the reactor.
class TimelineCollector {
 public:
  TimelineCollector(Reactor& reactor, const DiagnosticsContext& context, const Recorder& recorder)
      : reactor_(reactor), context_(context), recorder_(recorder) {}

  /// Stops any earlier timeline. Returns when all ranks are recording, or after a timeout.
  void start(const std::string& path, std::int64_t most_bytes, bool marks_cycles);
  /// Returns when all events so far are in the file, or after a timeout.
  void stop();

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

  Task<> connect_to_ranks(Shared recording);
  Task<> connect_to_local_rank(Shared recording, int rank);
  Task<> accept_side_connections(Shared recording);
  Task<> collect(Shared recording, Socket socket);
  Task<> finish(Shared recording);

  Reactor& reactor_;
  const DiagnosticsContext& context_;
  const Recorder& recorder_;
  Shared recording_;
};

}  // namespace roundel
