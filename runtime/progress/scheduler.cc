#include "runtime/progress/scheduler.h"

#include "base/errors.h"
#include "base/process.h"

namespace roundel {
namespace {

using namespace std::chrono_literals;

/// A waiter has nothing better to do, and waking from a sleep takes tens of microseconds.
constexpr Engine::Persistence kWaiterWithOwnCore{.spins = 256, .yielding = 1000us};
constexpr Engine::Persistence kWaiterOnSharedCore{.spins = 0, .yielding = 1000us};
/// The background thread takes its core from the program's computation.
constexpr Engine::Persistence kBackground{.spins = 256, .yielding = 50us};

/// Polling the network takes system calls, so that a few polls last as long as hundreds of spins.
Engine::Persistence adapted(Engine::Persistence persistence, const Transport& transport) {
  if (transport.is_networked()) persistence.spins /= 64;
  return persistence;
}

/// A program that has waited for one of its operations mostly waits for the next at once.
constexpr Clock::duration kNextWaitWithin = 30us;

/// At shutdown: how long operations may stand still before they are given up.
constexpr Seconds kShutdownGrace{1};
constexpr Seconds kShutdownGraceOnGpu{30};

}  // namespace

Scheduler::Scheduler(Engine& engine, const Context& context, std::function<void()> check_interrupt)
    : engine_(engine),
      context_(context),
      check_interrupt_(std::move(check_interrupt)),
      waiter_persistence_(
          adapted(context.transport.topology().crowded ? kWaiterOnSharedCore : kWaiterWithOwnCore,
                  context.transport)),
      background_([this] { run_in_background(); }) {}

template <class Work>
auto Scheduler::drive(Lock& lock, Work work) {
  driver_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  lock.unlock();
  const std::optional<Engine::Nap> nap = work();
  lock.lock();
  driver_.store({}, std::memory_order_relaxed);
  engine_released_.notify_all();
  return nap;
}

template <class Condition>
void Scheduler::work_until(Condition is_done, const Operation* awaited) {
  Waiters::Wait wait(engine_.waiters(), awaited);
  Lock lock(mutex_);
  const auto enter = [&] {
    waiters_.store(waiters_ + 1, std::memory_order_relaxed);
    // This thread does that work now, and rouses the other for whatever it leaves.
    alarm_queue_ = nullptr;
    alarm_.dismiss();
  };
  const auto leave = [&](Clock::duration back_within) {
    waiters_.store(waiters_ - 1, std::memory_order_relaxed);
    if (waiters_ == 0 && context_.registry.unfinished() == 0) return;
    if (waiters_ > 0 || !is_resting_) return wake_locked();
    alarm_.ring_at(Clock::now() + back_within);
  };
  enter();
  constexpr Clock::time_point kUnset{};  // So that a short wait never reads the clock.
  Clock::time_point next_check = kUnset;
  while (!is_done()) {
    std::optional<Engine::Nap> nap;
    if (is_driven()) {
      engine_released_.wait_for(lock, kLongestSleep);
    } else {
      nap = drive(lock, [&] {
        engine_.flush();
        return engine_.work(is_done, waiter_persistence_);
      });
      if (!nap) break;
    }
    lock.unlock();
    if (nap) engine_.sleep(*nap);
    if (next_check == kUnset) next_check = after(kLongestSleep / 2);
    const bool checks = awaited != nullptr && check_interrupt_ && Clock::now() >= next_check;
    lock.lock();
    if (!checks && !wait.is_due()) continue;
    // The program's code runs here. A signal handler or the GIL can keep it for minutes, in which
    // the peers still need this rank's part in their transfers.
    leave(kLongestSleep);
    lock.unlock();
    if (checks) {
      next_check = kUnset;
      check_interrupt_();
    }
    wait.report();
    lock.lock();
    enter();
  }
  leave(kNextWaitWithin);
}

void Scheduler::wait(const Operation& operation) {
  const auto is_done = [&] {
    return operation.stage.load(std::memory_order_acquire) != Stage::pending;
  };
  if (is_done()) return;
  if (holds_engine()) reject("a hook cannot wait for an operation");
  work_until(is_done, &operation);
}

void Scheduler::wake() {
  const std::scoped_lock lock(mutex_);
  wake_locked();
}

void Scheduler::wake_when_due(const SubmissionQueue& queue) {
  const std::scoped_lock lock(mutex_);
  if (!set_alarm(queue)) wake_locked();
}

void Scheduler::postpone(const SubmissionQueue& queue) {
  const std::scoped_lock lock(mutex_);
  if (alarm_queue_ == &queue) set_alarm(queue);
}

bool Scheduler::set_alarm(const SubmissionQueue& queue) {
  const Clock::time_point due = queue.due();
  if (due == SubmissionQueue::kNow || due == SubmissionQueue::kNever) return false;
  if (!is_resting_ || waiters_ > 0) return false;
  const bool is_sole = alarm_.wanted() == Alarm::kNever || alarm_queue_ == &queue;
  alarm_queue_ = is_sole ? &queue : nullptr;
  if (is_sole || due < alarm_.wanted()) alarm_.ring_at(due);
  return true;
}

void Scheduler::rouse_background() {
  alarm_queue_ = nullptr;
  if (std::exchange(is_resting_, false)) alarm_.ring_now();
}

void Scheduler::wake_locked() {
  if (waiters_ == 0) rouse_background();
  Doorbell::fence();
  context_.transport.doorbell().ring();
}

// The background thread gives way to any waiter, so only a second waiter needs telling.
void Scheduler::notify_waiters() {
  if (waiters_ <= 1) return;
  const std::scoped_lock lock(mutex_);
  engine_released_.notify_all();
  wake_locked();
}

void Scheduler::run_in_background() {
  become_helper_thread("roundel-engine");
  const auto should_rest = [this] {
    return stopping_ || waiters_ > 0 || context_.registry.unfinished() == 0;
  };
  Lock lock(mutex_);
  while (!stopping_) {
    if (should_rest()) {
      is_resting_ = true;
      lock.unlock();
      alarm_.sleep();
      lock.lock();
      alarm_.note_heard();
      is_resting_ = false;
      alarm_queue_ = nullptr;
    } else if (const auto nap = drive(lock, [&] {
                 return engine_.work(should_rest, adapted(kBackground, context_.transport));
               })) {
      lock.unlock();
      engine_.sleep(*nap);
      lock.lock();
    }
  }
}

void Scheduler::shut_down(std::string_view circumstance) {
  stop(true, [&] { engine_.shut_down(circumstance); });
}

void Scheduler::abort(const Error& cause) {
  stop(false, [&] { engine_.give_up(cause); });
}

void Scheduler::stop(bool lets_operations_finish, const std::function<void()>& last_act) {
  if (holds_engine()) reject("a hook cannot shut Roundel down");
  std::call_once(stopped_, [&] {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
      rouse_background();
      wake_locked();
    }
    background_.join();
    // The others may be waiting for operations that nobody here has waited for.
    const Clock::time_point asked = Clock::now();
    const auto is_settled = [&] {
      if (!lets_operations_finish || context_.registry.unfinished() == 0) return true;
      if (!holds_engine()) return false;  // The rest may only be asked of the engine's holder.
      const Clock::time_point now = Clock::now();
      const Seconds idle = now - std::max(asked, engine_.idle_since().value_or(now));
      return idle > (context_.gpu.busy() ? kShutdownGraceOnGpu : kShutdownGrace);
    };
    work_until(is_settled, nullptr);
    Lock lock(mutex_);
    engine_released_.wait(lock, [this] { return !is_driven(); });
    drive(lock, [&] {
      last_act();
      return std::nullopt;
    });
    wake_locked();
  });
}

}  // namespace roundel
