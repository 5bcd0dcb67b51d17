#include "runtime/watchdog/waiters.h"

#include <csignal>
#include <ctime>

namespace roundel {
namespace {

/// A thread that pauses or computes for longer between two polls has other things to do.
constexpr Seconds kLongestPauseBetweenPolls{1.5};
constexpr Seconds kMostWorkBetweenPolls{0.001};

Seconds cpu_time_of_this_thread() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

bool has_ended(int thread) { return tgkill(getpid(), thread, 0) != 0; }

}  // namespace

Waiters::Wait::~Wait() {
  if (!entry_) return;
  const std::scoped_lock lock(waiters_.mutex_);
  waiters_.entries_.erase(*entry_);
}

bool Waiters::Wait::is_due() {
  if (operation_ == nullptr) return false;
  if (!next_report_) next_report_ = after(waiters_.interval_);
  return Clock::now() >= *next_report_;
}

void Waiters::Wait::report() {
  if (!is_due()) return;
  next_report_ = after(waiters_.interval_);
  Entry entry = waiters_.describe(operation_);
  const std::scoped_lock lock(waiters_.mutex_);
  if (!entry_) entry_ = waiters_.entries_.emplace(waiters_.entries_.end());
  **entry_ = std::move(entry);
}

Waiters::Entry Waiters::describe(const Operation* operation) const {
  return {operation, this_thread_id(), describe_ ? describe_() : Caller{}};
}

void Waiters::add_caller() {
  const std::scoped_lock lock(mutex_);
  last_caller_.store(this_thread_id(), std::memory_order_relaxed);
  callers_.insert(this_thread_id());
  // A program may start a thread for each call.
  if (callers_.size() < 2 * callers_after_pruning_ + 64) return;
  std::erase_if(callers_, has_ended);
  std::erase_if(pollers_, [](const auto& poller) { return has_ended(poller.first); });
  callers_after_pruning_ = callers_.size();
}

void Waiters::note_poll(const Operation& operation) {
  note_caller();
  const Clock::time_point now = Clock::now();
  std::unique_lock lock(mutex_);
  Poller& poller = pollers_[this_thread_id()];
  if (now - poller.last > kLongestPauseBetweenPolls) poller = {now, now, cpu_time_of_this_thread()};
  poller.last = now;
  ++poller.polls;
  if (now - poller.first < interval_) return;

  const Seconds cpu_time = cpu_time_of_this_thread();
  const bool only_polls =
      cpu_time - poller.cpu_time_at_first < poller.polls * kMostWorkBetweenPolls;
  lock.unlock();
  std::optional<Entry> entry;
  if (only_polls) entry.emplace(describe(&operation)).is_polling = true;
  lock.lock();
  poller = {now, now, cpu_time_of_this_thread(), 0, std::move(entry)};
}

std::vector<Waiters::Entry> Waiters::list() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Entry> waiting(entries_.begin(), entries_.end());
  for (const auto& [thread, poller] : pollers_) {
    if (poller.entry && Clock::now() - poller.last <= kLongestPauseBetweenPolls) {
      waiting.push_back(*poller.entry);
    }
  }
  return waiting;
}

bool Waiters::has_called(int thread) const {
  const std::scoped_lock lock(mutex_);
  return callers_.contains(thread);
}

}  // namespace roundel
