#include "runtime/diagnostics/recorder.h"

#include <algorithm>
#include <utility>

#include "base/prefetch.h"

namespace roundel {

std::shared_ptr<SetLog> Recorder::add_set(const ChannelKey& key) {
  auto set = std::make_shared<SetLog>(SetLog{ControllerId::of(key), key.members});
  const std::scoped_lock lock(lock_);
  // A removed set is forgotten with its last operation.
  std::erase_if(sets_, [this](const std::shared_ptr<SetLog>& old) {
    return old.use_count() == 1 && old->latest + (2 * kKept) < submitted_;
  });
  set->latest = submitted_;
  return sets_.emplace_back(std::move(set));
}

void Recorder::number(Operation& operation, SetLog& set, Clock::time_point now) {
  set.latest = submitted_++;
  operation.trail.serial = {.set = set.name, .index = set.latest, .submitted = now};
}

void Recorder::remember(const Operation& operation, Clock::time_point now) {
  ring_[finished_++ % kKept].describe_finished(operation, now);
  if (operation.error) {
    ++stats_.failures;
    return;
  }
  Stats::Tally& tally = stats_.by_collective[static_cast<int>(operation.request.collective)];
  ++tally.operations;
  tally.bytes += operation.bytes;
}

void Recorder::open(Operation& operation, SetLog& set, Clock::time_point now) {
  const std::scoped_lock lock(lock_);
  number(operation, set, now);
  operation.trail.older = newest_;
  (newest_ != nullptr ? newest_->trail.newer : oldest_) = &operation;
  newest_ = &operation;
}

void Recorder::announce(SetLog& set, Clock::time_point now) {
  const std::scoped_lock lock(lock_);
  if (set.waiting_since == Clock::time_point()) set.waiting_since = now;
}

void Recorder::match(SetLog& set, std::span<const Match> ready, bool waits_on,
                     Clock::time_point now) {
  const std::scoped_lock lock(lock_);
  ++stats_.rounds;
  stats_.waiting_seconds += Seconds(now - set.waiting_since).count();
  set.waiting_since = waits_on ? now : Clock::time_point();
  for (const Match& one : ready) {
    if (one.local != nullptr) one.local->trail.serial.sequence = set.matched;
    ++set.matched;
  }
}

void Recorder::count_transfer(Clock::duration time) {
  const std::scoped_lock lock(lock_);
  ++stats_.transfers;
  stats_.transfer_seconds += Seconds(time).count();
}

void Recorder::close(std::span<Operation* const> operations, Clock::time_point now) {
  const std::scoped_lock lock(lock_);
  for (const Operation* operation : operations) {
    const Trail& trail = operation->trail;
    (trail.older != nullptr ? trail.older->trail.newer : oldest_) = trail.newer;
    (trail.newer != nullptr ? trail.newer->trail.older : newest_) = trail.older;
    remember(*operation, now);
  }
}

void Recorder::record_whole(Operation& operation, SetLog& set, Clock::time_point now) {
  const std::scoped_lock lock(lock_);
  number(operation, set, now);
  operation.trail.serial.sequence = set.matched++;
  ++stats_.rounds;
  ++stats_.transfers;
  remember(operation, now);
  // The ring is too large for the nearest cache, and the next call would wait for its entry.
  prefetch_for_writing(ring_[finished_ % kKept]);
}

void Recorder::begin_blocking() {
  const std::scoped_lock lock(lock_);
  ++blocked_threads_;
}

void Recorder::end_blocking(Clock::duration time) {
  const std::scoped_lock lock(lock_);
  --blocked_threads_;
  stats_.blocked_seconds += Seconds(time).count();
}

Stats Recorder::stats() const {
  const std::scoped_lock lock(lock_);
  return totals();
}

Stats Recorder::totals() const {
  Stats stats = stats_;
  stats.in_flight = submitted_ - finished_;
  for (const Stats::Tally& tally : stats.by_collective) {
    stats.operations += tally.operations;
    stats.bytes += tally.bytes;
  }
  return stats;
}

Snapshot Recorder::snapshot(std::int64_t finished, std::int64_t open) const {
  Snapshot copy;
  {
    const std::scoped_lock lock(lock_);
    copy.stats = totals();
    copy.blocked_threads = blocked_threads_;
    for (const auto& set : sets_) copy.sets.push_back(*set);
    for (std::int64_t age = std::min({finished, finished_, kKept}); age > 0; --age) {
      copy.operations.push_back(ring_[(finished_ - age) % kKept]);
    }
    for (const Operation* one = oldest_; one != nullptr && open-- > 0; one = one->trail.newer) {
      copy.operations.emplace_back().describe(*one);
    }
  }
  std::ranges::sort(copy.operations, {}, [](const Entry& entry) { return entry.serial.index; });
  return copy;
}

std::int64_t Recorder::world_sequence() const {
  const std::scoped_lock lock(lock_);
  return sets_.empty() ? 0 : sets_[0]->matched;
}

bool Recorder::has_finished(std::int64_t sequence) const {
  if (world_sequence() < sequence) return false;
  const std::scoped_lock lock(lock_);
  for (const Operation* one = oldest_; one != nullptr; one = one->trail.newer) {
    const Serial& serial = one->trail.serial;
    const bool is_among_them = serial.sequence >= 0 && serial.sequence < sequence;
    if (is_among_them && serial.set.tag == sets_[0]->name.tag) return false;
  }
  return true;
}

}  // namespace roundel
