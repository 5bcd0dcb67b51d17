#include "runtime/diagnostics/debug_server.h"

#include <fmt/ranges.h>

#include "base/net/local_socket.h"
#include "control/connect/side_connections.h"
#include "runtime/diagnostics/counter_queries.h"

namespace roundel {
namespace {

constexpr int kStatusVersion = 1;
constexpr Seconds kRequestTimeout{10};

std::string job_json(const DiagnosticsContext& context) {
  const Topology& topology = context.topology;
  std::vector<std::string> ranks;
  for (int rank = 0; rank < topology.size(); ++rank) {
    ranks.push_back("{" + rank_identity_json(topology, rank) + "}");
  }
  return fmt::format(
      R"({{"format":"roundel-status","version":{},"job":"{}","generation":{},"ranks":[{}]}})",
      kStatusVersion, topology.name, context.settings.generation, fmt::join(ranks, ","));
}

}  // namespace

DebugServer::DebugServer(const DiagnosticsContext& context, const Recorder& recorder,
                         TraceBuffer& trace_buffer, Dumper& dumper,
                         std::function<void(const Error&)> on_death,
                         std::function<void()> on_sigterm)
    : context_(context),
      on_death_(std::move(on_death)),
      on_sigterm_(std::move(on_sigterm)),
      reactor_([&log = context.log](const Error& error) {
        log(LogLevel::warning, "the status service or the timeline failed: {}", error.what());
      }),
      stacks_(context.health.status_store(), context.topology, context.describe_stacks),
      status_queries_(reactor_, context.health.status_store(), context.topology, recorder, dumper,
                      stacks_),
      trace_sender_(reactor_, context.topology, recorder, trace_buffer),
      timeline_collector_(reactor_, context, recorder, trace_buffer),
      counter_collector_(reactor_, context, recorder),
      straggler_monitor_(reactor_, context, counter_collector_) {
  // SIGTERM is routine in an elastic job, where a worker writes its last commit instead of a dump.
  if (context.settings.generation < 0) sigterm_.emplace();
  reactor_.spawn(poll_periodically());
  if (context.topology.rank == 0 && context.topology.size() > 1 &&
      context.settings.straggler_warning > Seconds(0)) {
    reactor_.spawn(straggler_monitor_.run());
  }
  try {
    reactor_.spawn(accept_connections(
        listen_locally(debug_server_name(context.topology, context.topology.rank))));
  } catch (const Error& error) {
    context.log(LogLevel::warning, "`roundel status` will not find this rank: {}", error.what());
  }
}

DebugServer::~DebugServer() {
  reactor_.spawn_and_wait(trace_sender_.finish());
  timeline_collector_.stop();
  reactor_.stop();
}

Task<> DebugServer::accept_connections(Socket listener) {
  while (true) {
    co_await until([&] { return reactor_.is_ready(listener, POLLIN); });
    Socket socket = listener.accept();
    if (socket) reactor_.spawn(serve_connection(std::move(socket)));
  }
}

Task<> DebugServer::serve_connection(Socket socket) {
  MessageSocket connection(reactor_, std::move(socket));
  const Clock::time_point deadline = after(kRequestTimeout);
  const std::function<bool()> has_expired = [&] { return reactor_.is_past(deadline); };
  const std::optional<std::string> received = co_await receive_message(connection, has_expired);
  const std::string request = received.value_or("");
  if (request.starts_with(kTimelineRequest)) {
    co_await trace_sender_.serve(connection, request == kTimelineWithCyclesRequest);
  } else if (request.starts_with(kRangeCountersRequest)) {
    co_await counter_collector_.serve(connection, request.substr(kRangeCountersRequest.size()));
  } else if (received) {
    co_await serve_command(connection, request);
  }
}

Task<> DebugServer::serve_command(MessageSocket& connection, std::string request) {
  // This goes out at once, and so shows the command that this rank is not frozen.
  connection.send(job_json(context_));
  connection.has_message_or_ended();
  if (request == kStatusRequest || request == kDumpRequest) {
    co_await status_queries_.serve(connection, request == kDumpRequest);
  } else if (request == kCountersRequest) {
    co_await serve_counters(connection, counter_collector_);
  } else if (request == kRecordRequest) {
    co_await timeline_collector_.serve(connection);
  }
  connection.close_after_sending();
  const Clock::time_point deadline = after(kRequestTimeout);
  co_await until([&] { return connection.has_message_or_ended() || reactor_.is_past(deadline); });
}

Task<> DebugServer::poll_periodically() {
  while (true) {
    if (sigterm_ && sigterm_->is_awaited()) {
      on_sigterm_();
      sigterm_->release();
    }
    status_queries_.answer_queries();
    stacks_.answer_requests();
    counter_collector_.sample();
    if (const auto death = on_death_ ? context_.health.find_death() : std::nullopt) {
      std::exchange(on_death_, nullptr)(*death);
    }
    if (context_.side_connections != nullptr) {
      for (Socket& socket : context_.side_connections->take())
        reactor_.spawn(serve_connection(std::move(socket)));
    }
    co_await reactor_.pause(kMaxSleep);
  }
}

}  // namespace roundel
