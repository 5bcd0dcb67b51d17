#pragma once

#include "runtime/diagnostics/calls.h"
#include "runtime/diagnostics/clock_offset.h"
#include "runtime/diagnostics/recorder.h"
#include "runtime/diagnostics/trace_buffer.h"

namespace roundel {

/// Takes a rank's events to rank 0, in the times of that rank's clock. It runs on the reactor.
class TraceSender {
 public:
  /// The timeline is never much further behind the job than this.
  static constexpr Seconds kBeat{0.025};

  TraceSender(Reactor& reactor, const Topology& topology, const Recorder& recorder,
              TraceBuffer& trace_buffer)
      : reactor_(reactor), topology_(topology), recorder_(recorder), trace_buffer_(trace_buffer) {}

  /// Runs the tape for as long as rank 0 wants it.
  Task<> serve(MessageSocket& line, bool marks_cycles);
  /// Delivers what is left, as the rank shuts down.
  Task<> finish();

 private:
  struct Run;

  /// Returns false once rank 0 has hung up, or has called again for a later timeline.
  Task<bool> deliver(Run& run, std::string_view events);

  Reactor& reactor_;
  const Topology& topology_;
  const Recorder& recorder_;
  TraceBuffer& trace_buffer_;
  int latest_run_ = 0;
  Clock::time_point last_receipt_;
  bool is_finishing_ = false;
};

}  // namespace roundel
