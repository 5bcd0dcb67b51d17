#pragma once

#include <memory>
#include <string>

#include "runtime/diagnostics/calls.h"
#include "runtime/diagnostics/context.h"
#include "runtime/diagnostics/recorder.h"
#include "runtime/diagnostics/timeline_file.h"

namespace roundel {

/// Rank 0's part in a timeline: it calls every rank's courier, and writes down what they bring.
/// One thread at a time starts and stops it, and the work is done on the reactor.
class Collector {
 public:
  Collector(Reactor& reactor, const DiagnosticsContext& context, const Recorder& recorder)
      : reactor_(reactor), context_(context), recorder_(recorder) {}

  /// Ends an earlier timeline. Returns when all ranks record, or some seem not to answer.
  void start(const std::string& path, std::int64_t most_bytes, bool marks_cycles);
  /// Returns when all that has happened is in the file, or some ranks seem not to answer.
  void stop();

 private:
  struct Recording {
    TimelineFile file;
    bool marks_cycles;
    /// How many ranks have answered, and how many of those have hung up.
    int answered = 0;
    int gone = 0;
    std::int64_t ends_after = -1;
    Clock::time_point last_events{};
    bool is_over = false;
  };
  using Shared = std::shared_ptr<Recording>;

  Task<> call_ranks(Shared recording);
  Task<> call_locally(Shared recording, int rank);
  Task<> take_side_lines(Shared recording);
  Task<> collect(Shared recording, Socket socket);
  Task<> wind_up(Shared recording);

  Reactor& reactor_;
  const DiagnosticsContext& context_;
  const Recorder& recorder_;
  Shared recording_;
};

}  // namespace roundel
