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

/// An event loop over poll(2) that runs coroutines, typically one for each socket.
class Reactor {
 public:
  /// A reactor without a thread. It runs only inside `run_until`.
  Reactor();
  /// A reactor with its own thread, which runs whatever the rest of the rank is doing. `on_error`
  /// receives any exception that a task throws.
  explicit Reactor(std::function<void(const Error&)> on_error);
  Reactor(const Reactor&) = delete;
  Reactor& operator=(const Reactor&) = delete;
  ~Reactor() { stop(); }

  /// Returns false if the deadline passes first. Rethrows what a task throws.
  bool run_until(const std::function<bool()>& is_done, const Deadline& deadline);

  /// Thread-safe.
  void spawn(Task<> task);
  /// Like `spawn`, but blocks until the task ends. It must not be called on the reactor's thread.
  void spawn_and_wait(Task<> task);
  /// Ends the thread, if there is one, and aborts the tasks.
  void stop();

  /// Conditions for tasks to wait on with `until`. A call that returns false registers the socket
  /// or the time, so that the reactor wakes for it.
  bool is_ready(const Socket& socket, short event);
  bool is_past(Clock::time_point time);

  Task<> pause(Seconds time);
  /// These give up if the peer disconnects or `has_expired` returns true.
  Task<std::optional<std::string>> receive(const Socket& socket, std::size_t size,
                                           std::function<bool()> has_expired);
  Task<> send(const Socket& socket, std::string bytes, std::function<bool()> has_expired);

 private:
  void run();
  /// Returns false once it is time to stop.
  bool start_spawned_tasks();
  bool advance_all();
  void sleep();

  std::function<void(const Error&)> on_error_;
  Descriptor wake_event_;
  std::mutex mutex_;
  std::vector<Task<>> spawned_;
  bool stopping_ = false;

  std::list<Strand> strands_;
  std::vector<pollfd> poll_set_;
  std::unordered_map<int, int> ready_;
  Clock::time_point wake_at_;
  std::thread thread_;
};

}  // namespace roundel
