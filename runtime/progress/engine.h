#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "runtime/negotiation/controller.h"
#include "runtime/watchdog/watchdog.h"

namespace roundel {

/// Advances all of a rank's teams. It has no thread: whoever holds it does everyone's work.
class Engine {
 public:
  /// A sleep that is safe to take after letting go of the engine.
  struct Nap {
    std::uint32_t ticket;
    Clock::duration longest;
  };

  /// How long a thread that waits for peers keeps its core.
  struct Persistence {
    int spins;
    std::chrono::microseconds yielding;
  };

  Engine(const Context& context, std::function<Caller()> describe_caller)
      : context_(context), watchdog_(context, std::move(describe_caller)) {}

  /// Any thread may call these three.
  Waiters& waiters() { return watchdog_.waiters(); }
  void adopt(std::shared_ptr<Controller> controller);
  void sleep(const Nap& nap) const { context_.transport.doorbell().sleep(nap.ticket, nap.longest); }

  /// Works until `is_done()`, or returns a nap when there is nothing to do for now.
  template <class Condition>
  std::optional<Nap> work(Condition is_done, Persistence persistence) {
    for (int idle_polls = 0; !is_done(); ++idle_polls) {
      if (advance()) {
        idle_polls = -1;
      } else if (!linger(idle_polls, persistence)) {
        const std::uint32_t ticket = context_.transport.doorbell().arm();
        if (!advance() && !check() && !is_done()) return Nap{ticket, prepare_nap()};
      }
    }
    return std::nullopt;
  }

  /// Makes every queued operation due.
  void flush();
  /// Since when nothing has moved, if it has not.
  std::optional<Clock::time_point> idle_since() const { return idle_since_; }
  /// Leaves the job cleanly. What is unfinished fails.
  void shut_down(std::string_view circumstance);
  /// Ends the job, because the program says so.
  void give_up(const Error& cause);

 private:
  bool advance();
  void take_arrivals();
  /// Waits a moment on the CPU, or returns false if it is time to sleep.
  bool linger(int idle_polls, Persistence persistence);
  /// Both say whether they found a reason to abort. Only the first looks at waits too.
  bool check();
  bool check_for_faults();
  void check_peers_and_gpu();
  template <class Check>
  bool aborts_on(Check check);
  /// Arranges the wake-ups, and returns how long the nap may last.
  Clock::duration prepare_nap();
  void handle_failure(Controller& controller, const Error& error);
  void abort(const Error& error);
  void end_controllers(const Error& error);

  const Context& context_;
  Watchdog watchdog_;
  std::vector<std::shared_ptr<Controller>> controllers_;
  std::optional<Clock::time_point> idle_since_;
  std::uint32_t moves_ = 0;
  std::optional<Error> ended_by_;
  /// The last time that a team needed a rank that had left cleanly.
  std::optional<Error> last_loss_;

  std::mutex arrivals_mutex_;
  std::vector<std::shared_ptr<Controller>> arrivals_;
  std::atomic<bool> has_arrivals_ = false;
};

}  // namespace roundel
