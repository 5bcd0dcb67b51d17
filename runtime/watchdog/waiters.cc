#include "runtime/watchdog/waiters.h"

namespace roundel {

Waiters::Wait::~Wait() {
  if (!entry_) return;
  const std::scoped_lock lock(waiters_.mutex_);
  waiters_.entries_.erase(*entry_);
}

void Waiters::Wait::go_on() {
  if (operation_ == nullptr) return;
  if (!next_look_) next_look_ = after(waiters_.interval_);
  if (Clock::now() < *next_look_) return;
  next_look_ = after(waiters_.interval_);
  Entry entry{operation_, std::this_thread::get_id(),
              waiters_.describe_ ? waiters_.describe_() : Caller{}};
  const std::scoped_lock lock(waiters_.mutex_);
  if (!entry_) entry_ = waiters_.entries_.emplace(waiters_.entries_.end());
  **entry_ = std::move(entry);
}

std::vector<Waiters::Entry> Waiters::list() const {
  const std::scoped_lock lock(mutex_);
  return {entries_.begin(), entries_.end()};
}

}  // namespace roundel
