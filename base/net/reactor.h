#pragma once

#include <poll.h>

#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/clock.h"
#include "base/net/socket.h"
#include "base/task.h"
#include "roundel/error.h"

namespace roundel {

/// An event loop that serves sockets, with a task for each.
class Reactor {
 public:
  /// It has no thread, and works only within `run_until`.
  Reactor();
  /// It has a thread, and works whatever the rest of the rank is doing. `on_fault` gets what a task
  /// throws.
  explicit Reactor(std::function<void(const Error&)> on_fault);
  Reactor(const Reactor&) = delete;
  Reactor& operator=(const Reactor&) = delete;
  ~Reactor() { stop(); }

  /// Returns false if patience runs out first. It throws what a task throws.
  bool run_until(const std::function<bool()>& is_done, const Deadline& deadline);

  /// Any thread may call it.
  void spawn(Task<> task);
  /// The same, but it returns when the task has ended. Not for the reactor's own thread.
  void spawn_and_wait(Task<> task);
  /// Ends the thread, if there is one, and aborts the tasks.
  void stop();

  /// Conditions for the tasks to wait `until`. Asking is what arranges the wake-up.
  bool is_ready(const Socket& socket, short event);
  bool is_past(Clock::time_point time);

  Task<> pause(Seconds time);
  /// Both give up if the peer hangs up or `has_expired`.
  Task<std::optional<std::string>> receive(const Socket& socket, std::size_t size,
                                           std::function<bool()> has_expired);
  Task<> send(const Socket& socket, std::string bytes, std::function<bool()> has_expired);

 private:
  void run();
  /// Returns false once it is time to stop.
  bool take_arrivals();
  bool advance_all();
  void sleep();

  std::function<void(const Error&)> on_fault_;
  Descriptor alarm_;
  std::mutex mutex_;
  std::vector<Task<>> arrivals_;
  bool stopping_ = false;

  std::list<Strand> strands_;
  std::vector<pollfd> wanted_;
  std::unordered_map<int, int> ready_;
  Clock::time_point wake_at_;
  std::thread thread_;
};

}  // namespace roundel
