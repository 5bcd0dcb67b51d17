#include "base/net/reactor.h"

#include <sys/eventfd.h>

#include <future>

#include "base/errors.h"
#include "base/net/socket_io.h"

namespace roundel {
namespace {

/// If the task throws, the promise is destroyed, which also ends the wait.
Task<> signal_when_done(Task<> task, std::promise<void> ended) {
  co_await task;
  ended.set_value();
}

}  // namespace

Reactor::Reactor() : on_error_([](const Error& /*error*/) { throw; }) {}

Reactor::Reactor(std::function<void(const Error&)> on_error)
    : on_error_(std::move(on_error)),
      wake_event_(check_system(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an event")),
      thread_([this] { run(); }) {}

bool Reactor::run_until(const std::function<bool()>& is_done, const Deadline& deadline) {
  // Interrupts are checked only periodically, since the check may have to wait for Python's GIL.
  for (Clock::time_point next_check = after(kMaxSleep / 4);;) {
    start_spawned_tasks();
    const bool moved = advance_all();
    if (is_done()) return true;
    if (is_past(next_check)) {
      if (deadline.has_passed()) return false;
      next_check = after(kMaxSleep / 4);
    } else if (!moved && spawned_.empty()) {
      sleep();
    }
  }
}

void Reactor::spawn(Task<> task) {
  const std::scoped_lock lock(mutex_);
  spawned_.push_back(std::move(task));
  if (wake_event_) eventfd_write(wake_event_.get(), 1);
}

void Reactor::spawn_and_wait(Task<> task) {
  std::promise<void> promise;
  const std::future<void> ended = promise.get_future();
  spawn(signal_when_done(std::move(task), std::move(promise)));
  ended.wait();
}

void Reactor::stop() {
  if (thread_.joinable()) {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
      eventfd_write(wake_event_.get(), 1);
    }
    thread_.join();
  }
  strands_.clear();
  spawned_.clear();
}

bool Reactor::is_ready(const Socket& socket, short event) {
  const auto found = ready_.find(socket.get());
  if (found != ready_.end() && (found->second & event) != 0) {
    found->second &= ~event;
    return true;
  }
  poll_set_.push_back({socket.get(), event, 0});
  return false;
}

bool Reactor::is_past(Clock::time_point time) {
  if (Clock::now() >= time) return true;
  wake_at_ = std::min(wake_at_, time);
  return false;
}

Task<> Reactor::pause(Seconds time) {
  const Clock::time_point end = after(time);
  co_await until([&] { return is_past(end); });
}

Task<std::optional<std::string>> Reactor::receive(const Socket& socket, std::size_t size,
                                                  std::function<bool()> has_expired) {
  std::string bytes(size, '\0');
  for (std::size_t filled = 0; filled < size;) {
    co_await until([&] { return is_ready(socket, POLLIN) || has_expired(); });
    const std::optional<std::size_t> count =
        receive_some(socket.descriptor(), std::span(bytes).subspan(filled));
    filled += count.value_or(0);
    if (!count || (filled < size && has_expired())) co_return std::nullopt;
  }
  co_return bytes;
}

Task<> Reactor::send(const Socket& socket, std::string bytes, std::function<bool()> has_expired) {
  while (const std::optional<std::size_t> count = send_some(socket.descriptor(), bytes)) {
    bytes.erase(0, *count);
    if (bytes.empty() || has_expired()) break;
    co_await until([&] { return is_ready(socket, POLLOUT) || has_expired(); });
  }
}

void Reactor::run() {
  become_helper_thread("roundel-reactor");
  while (start_spawned_tasks()) {
    if (!advance_all()) sleep();
  }
}

bool Reactor::start_spawned_tasks() {
  const std::scoped_lock lock(mutex_);
  for (Task<>& task : spawned_) strands_.emplace_back(std::move(task));
  spawned_.clear();
  return !stopping_;
}

bool Reactor::advance_all() {
  poll_set_.assign(1, {wake_event_.get(), POLLIN, 0});
  wake_at_ = Clock::now() + std::chrono::hours(1);
  bool moved = false;
  strands_.remove_if([&](Strand& strand) {
    try {
      moved |= strand.advance();
      return strand.done();
    } catch (...) {
      on_error_(current_error());
      moved = true;
      return true;
    }
  });
  return moved;
}

void Reactor::sleep() {
  const auto timeout = std::chrono::ceil<std::chrono::milliseconds>(wake_at_ - Clock::now());
  poll(poll_set_.data(), poll_set_.size(), std::max(0, static_cast<int>(timeout.count())));
  ready_.clear();
  for (const pollfd& watched : poll_set_) {
    if (watched.revents != 0) ready_[watched.fd] |= watched.events;
  }
  eventfd_t count = 0;
  if (poll_set_[0].revents != 0) eventfd_read(wake_event_.get(), &count);
}

}  // namespace roundel
