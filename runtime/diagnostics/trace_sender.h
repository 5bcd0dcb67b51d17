#pragma once

#include "runtime/diagnostics/clock_offset.h"
#include "runtime/diagnostics/debug_protocol.h"
#include "runtime/diagnostics/recorder.h"
#include "runtime/diagnostics/trace_buffer.h"

namespace roundel {

/// Sends a rank's timeline events to the collector, converted to its clock. It runs on the reactor.
class TraceSender {
 public:
  /// The timeline is never much further behind the job than this.
  static constexpr Seconds kSendInterval{0.025};

  TraceSender(Reactor& reactor, const Topology& topology, const Recorder& recorder,
              TraceBuffer& trace_buffer)
      : reactor_(reactor), topology_(topology), recorder_(recorder), trace_buffer_(trace_buffer) {}

  /// Records and sends events until the collector ends the timeline.
  Task<> serve(MessageSocket& connection, bool marks_cycles);
  /// Delivers what is left, as the rank shuts down.
  Task<> finish();

 private:
  struct Run;

  /// Returns false once the collector has disconnected, or a newer timeline has started.
  Task<bool> deliver(Run& run, std::string_view events);

  Reactor& reactor_;
  const Topology& topology_;
  const Recorder& recorder_;
  TraceBuffer& trace_buffer_;
  int latest_run_ = 0;
  Clock::time_point last_ack_;
  bool is_finishing_ = false;
};

}  // namespace roundel
