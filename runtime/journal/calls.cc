#include "runtime/journal/calls.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <future>

#include "runtime/journal/dump.h"

namespace roundel {
namespace {

/// A promise that is dropped unkept also ends the wait, so the task may throw.
Task<> keep_promise_after(Task<> task, std::promise<void> ended) {
  co_await task;
  ended.set_value();
}

}  // namespace

std::string desk_name(const Topology& topology, int rank) {
  return fmt::format("status.{}.{}.{}", geteuid(), public_name_of(topology), rank);
}

Socket own_socket(const std::function<Descriptor()>& open) {
  return Socket::adopt([&] { return fcntl(open().get(), F_DUPFD_CLOEXEC, 0); });
}

Task<std::optional<std::string>> hear(Conversation& line, std::function<bool()> has_expired) {
  co_await until([&] { return line.has_message_or_ended() || has_expired(); });
  co_return line.take_message();
}

Task<> sleep_on(Reactor& reactor, Seconds time) {
  const Clock::time_point end = after(time);
  co_await until([&] { return reactor.is_past(end); });
}

void run_on(Reactor& reactor, Task<> task) {
  std::promise<void> promise;
  const std::future<void> ended = promise.get_future();
  reactor.spawn(keep_promise_after(std::move(task), std::move(promise)));
  ended.wait();
}

}  // namespace roundel
