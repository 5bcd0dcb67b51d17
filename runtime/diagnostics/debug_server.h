#pragma once

#include "base/log.h"
#include "runtime/diagnostics/context.h"
#include "runtime/diagnostics/dump.h"
#include "runtime/diagnostics/status_queries.h"
#include "runtime/diagnostics/stragglers.h"
#include "runtime/diagnostics/timeline_collector.h"
#include "runtime/diagnostics/trace_sender.h"
#include "runtime/process/sigterm.h"

namespace roundel {

/// The diagnostics thread, which answers requests whatever the program is doing. Its clients are
/// commands such as `roundel status`, on a local socket that only the same user can connect to, and
/// the ranks that collect counters or a timeline.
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

  TimelineCollector& timeline_collector() { return timeline_collector_; }

 private:
  Task<> accept_connections(Socket listener);
  Task<> serve_connection(Socket socket);
  Task<> serve_command(MessageSocket& connection, std::string request);
  /// Polls for events that wake no file descriptor: SIGTERM, queries, dead peers and new
  /// connections.
  Task<> poll_periodically();

  const DiagnosticsContext& context_;
  std::function<void(const Error&)> on_death_;
  std::function<void()> on_sigterm_;
  std::optional<SigtermWatch> sigterm_;
  Reactor reactor_;
  StackResponder stacks_;
  StatusQueries status_queries_;
  TraceSender trace_sender_;
  TimelineCollector timeline_collector_;
  CounterCollector counter_collector_;
  StragglerMonitor straggler_monitor_;
};

}  // namespace roundel
