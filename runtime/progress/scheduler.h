#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "runtime/progress/alarm.h"
#include "runtime/progress/engine.h"

namespace roundel {

/// Decides which thread runs the engine. A thread that waits for an operation does, as it would
/// otherwise only be woken later. When none does, the background thread gives asynchronous
/// operations their overlap with computation. Nobody holds the engine while asleep.
class Scheduler {
 public:
  Scheduler(Engine& engine, const Context& context, std::function<void()> check_interrupt);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler() { shut_down(""); }

  /// Returns once the operation is past `Stage::pending`.
  void wait(const Operation& operation);
  /// Calls `work(spins)` while nobody else can take the engine, unless somebody has it or wants it.
  template <class Work>
  void if_engine_is_free(Work work) {
    const std::scoped_lock lock(mutex_);
    if (!is_driven() && waiters_ == 0) work(waiter_persistence_.spins);
  }
  /// There is new work that no thread may be about to do.
  void wake();
  /// The same for a queue that has become due sooner. If the background thread has nothing else to
  /// do, it sleeps on until then, and so a wait that comes first never disturbs it.
  void wake_when_due(const SubmissionQueue& queue);
  /// A queue has become due later.
  void postpone(const SubmissionQueue& queue);
  /// Operations have moved on, which another thread may be waiting for.
  void notify_waiters();
  /// True for the program's code only while it runs in a hook.
  bool holds_engine() const {
    return driver_.load(std::memory_order_relaxed) == std::this_thread::get_id();
  }

  /// Gives open operations a moment to finish, then shuts the engine down.
  void shut_down(std::string_view circumstance);
  void abort(const Error& cause);

 private:
  using Lock = std::unique_lock<std::mutex>;

  /// Only a wait for an operation can be interrupted.
  template <class Condition>
  void work_until(Condition is_done, const Operation* awaited);
  /// Ends the background thread, and has the engine do `last_act`. Only the first call counts.
  void stop(bool lets_operations_finish, const std::function<void()>& last_act);
  /// Holds the engine while `work` runs, without the lock.
  template <class Work>
  auto drive(Lock& lock, Work work);
  void run_in_background();
  void wake_locked();
  void rouse_background();
  /// Sets the alarm for when the queue is due, or returns false if that will not do.
  bool set_alarm(const SubmissionQueue& queue);
  bool is_driven() const { return driver_.load(std::memory_order_relaxed) != std::thread::id(); }

  Engine& engine_;
  const Context& context_;
  std::function<void()> check_interrupt_;
  Engine::Persistence waiter_persistence_;

  std::mutex mutex_;
  std::condition_variable engine_released_;
  Alarm alarm_;
  /// Whether the background thread sleeps on the alarm, and has not been roused.
  bool is_resting_ = false;
  /// The queue for which the alarm is set, if that is its only reason.
  const SubmissionQueue* alarm_queue_ = nullptr;
  /// Written under the mutex.
  std::atomic<std::thread::id> driver_;
  std::atomic<int> waiters_ = 0;
  std::atomic<bool> stopping_ = false;
  std::once_flag stopped_;
  std::thread background_;
};

}  // namespace roundel
