#pragma once

#include "base/log.h"
#include "runtime/diagnostics/collector.h"
#include "runtime/diagnostics/context.h"
#include "runtime/diagnostics/dump.h"
#include "runtime/diagnostics/inquiries.h"
#include "runtime/diagnostics/trace_sender.h"
#include "runtime/process/sigterm.h"

namespace roundel {

/// The journal's thread, which answers for a rank whatever the program is doing. Its callers are
/// `roundel status`, on a local socket that only this user gets through to, and rank 0's timeline.
class DebugServer {
 public:
  /// `on_death` is called once if a peer's process is gone, which a busy rank would not notice.
  /// `on_sigterm` is called just before that signal ends the process.
  DebugServer(const DiagnosticsContext& context, const Recorder& recorder,
              TraceBuffer& trace_buffer, Dumper& dumper, std::function<void(const Error&)> on_death,
              std::function<void()> on_sigterm);
  DebugServer(const DebugServer&) = delete;
  DebugServer& operator=(const DebugServer&) = delete;
  /// Completes the timeline.
  ~DebugServer();

  Collector& collector() { return collector_; }

 private:
  Task<> answer_calls(Socket listener);
  Task<> attend(Socket socket);
  /// Looks for what comes without a wake-up.
  Task<> make_rounds();

  const DiagnosticsContext& context_;
  std::function<void(const Error&)> on_death_;
  std::function<void()> on_sigterm_;
  std::optional<SigtermWatch> sigterm_;
  Reactor reactor_;
  StackResponder stacks_;
  Inquiries inquiries_;
  TraceSender trace_sender_;
  Collector collector_;
};

}  // namespace roundel
