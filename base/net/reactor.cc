#include "base/net/reactor.h"

#include <sys/eventfd.h>

#include <future>

#include "base/errors.h"
#include "base/net/socket_io.h"

namespace roundel {
namespace {

/// A promise that is dropped unkept also ends the wait, so the task may throw.
Task<> keep_promise_after(Task<> task, std::promise<void> ended) {
  co_await task;
  ended.set_value();
}

}  // namespace

Reactor::Reactor() : on_fault_([](const Error& /*error*/) { throw; }) {}

Reactor::Reactor(std::function<void(const Error&)> on_fault)
    : on_fault_(std::move(on_fault)),
      alarm_(check_system(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an event")),
      thread_([this] { run(); }) {}

bool Reactor::run_until(const std::function<bool()>& is_done, const Deadline& deadline) {
  // Not at every turn, since a check for interrupts may have to wait for Python's GIL.
  for (Clock::time_point next_check = after(kLongestSleep / 4);;) {
    take_arrivals();
    const bool moved = advance_all();
    if (is_done()) return true;
    if (is_past(next_check)) {
      if (deadline.has_passed()) return false;
      next_check = after(kLongestSleep / 4);
    } else if (!moved && arrivals_.empty()) {
      sleep();
    }
  }
}

void Reactor::spawn(Task<> task) {
  const std::scoped_lock lock(mutex_);
  arrivals_.push_back(std::move(task));
  if (alarm_) eventfd_write(alarm_.get(), 1);
}

void Reactor::spawn_and_wait(Task<> task) {
  std::promise<void> promise;
  const std::future<void> ended = promise.get_future();
  spawn(keep_promise_after(std::move(task), std::move(promise)));
  ended.wait();
}

void Reactor::stop() {
  if (thread_.joinable()) {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
      eventfd_write(alarm_.get(), 1);
    }
    thread_.join();
  }
  strands_.clear();
  arrivals_.clear();
}

bool Reactor::is_ready(const Socket& socket, short event) {
  const auto found = ready_.find(socket.get());
  if (found != ready_.end() && (found->second & event) != 0) {
    found->second &= ~event;
    return true;
  }
  wanted_.push_back({socket.get(), event, 0});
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
  become_helper_thread("roundel-watch");
  while (take_arrivals()) {
    if (!advance_all()) sleep();
  }
}

bool Reactor::take_arrivals() {
  const std::scoped_lock lock(mutex_);
  for (Task<>& task : arrivals_) strands_.emplace_back(std::move(task));
  arrivals_.clear();
  return !stopping_;
}

bool Reactor::advance_all() {
  wanted_.assign(1, {alarm_.get(), POLLIN, 0});
  wake_at_ = Clock::now() + std::chrono::hours(1);
  bool moved = false;
  strands_.remove_if([&](Strand& strand) {
    try {
      moved |= strand.advance();
      return strand.done();
    } catch (...) {
      on_fault_(current_error());
      moved = true;
      return true;
    }
  });
  return moved;
}

void Reactor::sleep() {
  const auto longest = std::chrono::ceil<std::chrono::milliseconds>(wake_at_ - Clock::now());
  poll(wanted_.data(), wanted_.size(), std::max(0, static_cast<int>(longest.count())));
  ready_.clear();
  for (const pollfd& watched : wanted_) {
    if (watched.revents != 0) ready_[watched.fd] |= watched.events;
  }
  eventfd_t count = 0;
  if (wanted_[0].revents != 0) eventfd_read(alarm_.get(), &count);
}

}  // namespace roundel
