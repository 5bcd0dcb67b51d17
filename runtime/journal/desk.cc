#include "runtime/journal/desk.h"

#include "transports/local_socket.h"
#include "transports/tcp/side_lines.h"

namespace roundel {
namespace {

constexpr Seconds kTimeToSpeak{10};

}  // namespace

Desk::Desk(Transport& transport, const Log& log, const Recorder& recorder, Tape& tape,
           Dumper& dumper, std::function<void(const Error&)> on_death)
    : transport_(transport),
      on_death_(std::move(on_death)),
      reactor_([&log](const Error& error) {
        log(LogLevel::warning, "the status service or the timeline failed: {}", error.what());
      }),
      inquiries_(reactor_, transport.board(), transport.topology(), recorder, dumper),
      courier_(reactor_, transport.topology(), recorder, tape),
      collector_(reactor_, transport, recorder, log) {
  reactor_.spawn(make_rounds());
  const std::string name = desk_name(transport.topology(), transport.topology().rank);
  try {
    reactor_.spawn(answer_calls(own_socket([&] { return listen_locally(name); })));
  } catch (const Error& error) {
    log(LogLevel::warning, "`roundel status` will not find this rank: {}", error.what());
  }
}

Desk::~Desk() {
  reactor_.spawn_and_wait(courier_.finish());
  collector_.stop();
  reactor_.stop();
}

Task<> Desk::answer_calls(Socket listener) {
  while (true) {
    co_await until([&] { return reactor_.is_ready(listener, POLLIN); });
    Socket socket = own_socket([&] { return accept_locally(listener.descriptor()); });
    if (socket) reactor_.spawn(attend(std::move(socket)));
  }
}

Task<> Desk::attend(Socket socket) {
  Conversation line(reactor_, std::move(socket));
  const Clock::time_point deadline = after(kTimeToSpeak);
  const std::function<bool()> has_expired = [&] { return reactor_.is_past(deadline); };
  const std::optional<std::string> heard = co_await hear(line, has_expired);
  const std::string call = heard.value_or("");
  if (call.starts_with(kTimelineCall)) {
    co_await courier_.serve(line, call == kTimelineWithCyclesCall);
  } else if (call == kStatusCall || call == kDumpCall) {
    co_await inquiries_.serve(line, call == kDumpCall);
  }
}

Task<> Desk::make_rounds() {
  // Rank 0's lines are the collector's.
  SideLines* const side_lines = transport_.topology().rank > 0 ? transport_.side_lines() : nullptr;
  while (true) {
    inquiries_.answer_questions();
    if (const auto death = on_death_ ? transport_.find_death() : std::nullopt) {
      std::exchange(on_death_, nullptr)(*death);
    }
    if (side_lines != nullptr) {
      for (Socket& socket : side_lines->take()) reactor_.spawn(attend(std::move(socket)));
    }
    co_await reactor_.pause(kLongestSleep);
  }
}

}  // namespace roundel
