#include "runtime/diagnostics/recorder.h"

#include <algorithm>
#include <utility>

#include "base/cpu_hints.h"
#include "runtime/ops/validation.h"

namespace roundel {

std::shared_ptr<SetRecord> Recorder::add_set(const ChannelKey& key) {
  auto set = std::make_shared<SetRecord>(SetRecord{ControllerId::of(key), key.members});
  const std::scoped_lock lock(lock_);
  // A removed set is dropped once its last operation has left the ring.
  std::erase_if(sets_, [this](const std::shared_ptr<SetRecord>& old) {
    return old.use_count() == 1 && old->latest + (2 * kKept) < submitted_;
  });
  set->latest = submitted_;
  return sets_.emplace_back(std::move(set));
}

void Recorder::number(Operation& operation, SetRecord& set, Clock::time_point now) {
  set.latest = submitted_++;
  operation.trace.order = {.set = set.name, .index = set.latest, .submitted = now};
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

void Recorder::open(Operation& operation, SetRecord& set, Clock::time_point now) {
  const std::scoped_lock lock(lock_);
  number(operation, set, now);
  operation.trace.older = newest_;
  (newest_ != nullptr ? newest_->trace.newer : oldest_) = &operation;
  newest_ = &operation;
}

void Recorder::announce(SetRecord& set, Clock::time_point now) {
  const std::scoped_lock lock(lock_);
  if (set.waiting_since == Clock::time_point()) set.waiting_since = now;
  time_peer_wait(set, true, now);
}

void Recorder::set_awaits_peers(SetRecord& set, bool awaits) {
  const Clock::time_point now = Clock::now();
  const std::scoped_lock lock(lock_);
  time_peer_wait(set, awaits, now);
}

// A receive is often posted early on purpose, so a pair's wait counts only while a thread blocks.
void Recorder::time_peer_wait(SetRecord& set, bool awaits, Clock::time_point now) {
  if (set.name.tag < ChannelKey::kFirstFreeTag) return;
  if (std::exchange(set.awaits_peers, awaits) == awaits) return;
  awaits ? peer_wait_.start(now) : peer_wait_.stop(now);
}

void Recorder::match(SetRecord& set, std::span<const Match> ready, bool waits_on,
                     Clock::time_point now) {
  const std::scoped_lock lock(lock_);
  ++stats_.rounds;
  stats_.waiting_seconds += Seconds(now - set.waiting_since).count();
  set.waiting_since = waits_on ? now : Clock::time_point();
  time_peer_wait(set, false, now);
  for (const Match& one : ready) {
    if (one.local != nullptr) one.local->trace.order.sequence = set.matched;
    ++set.matched;
  }
}

void Recorder::count_transfer(Clock::duration time) {
  const std::scoped_lock lock(lock_);
  ++stats_.transfers;
  stats_.transfer_seconds += Seconds(time).count();
}

void Recorder::unlink(const Operation& operation) {
  const OperationTrace& trace = operation.trace;
  (trace.older != nullptr ? trace.older->trace.newer : oldest_) = trace.newer;
  (trace.newer != nullptr ? trace.newer->trace.older : newest_) = trace.older;
}

void Recorder::close(std::span<Operation* const> operations, Clock::time_point now) {
  const std::scoped_lock lock(lock_);
  for (const Operation* operation : operations) {
    unlink(*operation);
    remember(*operation, now);
  }
}

void Recorder::record_fast_path(Operation& operation, SetRecord& set, Clock::time_point now) {
  const std::scoped_lock lock(lock_);
  number(operation, set, now);
  remember_fast_path(operation, set, now);
}

void Recorder::close_fast_path(Operation& operation, SetRecord& set, Clock::time_point now) {
  const std::scoped_lock lock(lock_);
  unlink(operation);
  remember_fast_path(operation, set, now);
}

void Recorder::remember_fast_path(Operation& operation, SetRecord& set, Clock::time_point now) {
  operation.trace.order.sequence = set.matched++;
  ++stats_.rounds;
  ++stats_.transfers;
  remember(operation, now);
  // The ring is too large for the L1 cache, so the next call would stall on its entry.
  prefetch_for_writing(ring_[finished_ % kKept]);
}

void Recorder::begin_blocking(const Operation& operation, Clock::time_point now) {
  const std::scoped_lock lock(lock_);
  ++blocked_threads_;
  if (is_pairwise(operation.request.collective)) peer_wait_.start(now);
}

void Recorder::end_blocking(const Operation& operation, Clock::time_point since,
                            Clock::time_point now) {
  const std::scoped_lock lock(lock_);
  --blocked_threads_;
  stats_.blocked_seconds += Seconds(now - since).count();
  if (is_pairwise(operation.request.collective)) peer_wait_.stop(now);
}

// A training step may call several optimizers, so the next one begins when one of them steps again.
std::optional<std::int64_t> Recorder::count_step(const void* optimizer, Clock::time_point now) {
  const std::scoped_lock lock(lock_);
  if (steps_ > 0 && std::ranges::count(stepped_, optimizer) == 0) {
    stepped_.push_back(optimizer);
    return std::nullopt;
  }
  stepped_.assign(1, optimizer);
  last_step_length_ = now - std::exchange(last_step_, now);
  return ++steps_;
}

Stats Recorder::stats() const {
  const std::scoped_lock lock(lock_);
  return totals();
}

Counters Recorder::counters() const {
  const std::scoped_lock lock(lock_);
  const Clock::time_point now = Clock::now();
  const Stats stats = totals();
  return {.time = Seconds(now - started_).count(),
          .last_step_time = Seconds(last_step_ - started_).count(),
          .last_step_seconds = Seconds(last_step_length_).count(),
          .steps = steps_,
          .operations = stats.operations,
          .failures = stats.failures,
          .in_flight = stats.in_flight,
          .bytes = stats.bytes,
          .peer_wait_seconds = peer_wait_.read(now).count(),
          .transfer_seconds = stats.transfer_seconds,
          .blocked_seconds = stats.blocked_seconds};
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
    for (const Operation* one = oldest_; one != nullptr && open-- > 0; one = one->trace.newer) {
      copy.operations.emplace_back().describe(*one);
    }
  }
  std::ranges::sort(copy.operations, {},
                    [](const OperationRecord& entry) { return entry.order.index; });
  return copy;
}

std::int64_t Recorder::world_sequence() const {
  const std::scoped_lock lock(lock_);
  return sets_.empty() ? 0 : sets_[0]->matched;
}

bool Recorder::has_finished(std::int64_t sequence) const {
  if (world_sequence() < sequence) return false;
  const std::scoped_lock lock(lock_);
  for (const Operation* one = oldest_; one != nullptr; one = one->trace.newer) {
    const SequenceInfo& order = one->trace.order;
    const bool is_among_them = order.sequence >= 0 && order.sequence < sequence;
    if (is_among_them && order.set.tag == sets_[0]->name.tag) return false;
  }
  return true;
}

}  // namespace roundel
