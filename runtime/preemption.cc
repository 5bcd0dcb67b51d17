#include "runtime/preemption.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <mutex>

namespace roundel {
namespace {

struct CaughtSignal {
  int number;
  struct sigaction previous{};
  std::atomic<bool> is_passing_on = false;
};

// Signals belong to the process, and not to one runtime.
std::array<CaughtSignal, 2> caught_signals{{{SIGTERM}, {SIGUSR1}}};
pid_t catching_process = 0;
std::atomic<bool> is_asked_to_stop = false;

void call(const struct sigaction& action, int number, siginfo_t* info, void* context) {
  if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) return;
  if ((action.sa_flags & SA_SIGINFO) != 0) {
    action.sa_sigaction(number, info, context);
  } else {
    action.sa_handler(number);
  }
}

void note_request_to_stop(int number, siginfo_t* info, void* context) {
  CaughtSignal& caught = caught_signals[number == SIGTERM ? 0 : 1];
  // A handler that once replaced this one may pass the signal back.
  if (caught.is_passing_on.exchange(true)) return;
  if (getpid() == catching_process) {
    is_asked_to_stop = true;
    call(caught.previous, number, info, context);
  } else {
    // A forked child gets it as it would have, or a pool's workers could not be terminated.
    sigaction(number, &caught.previous, nullptr);
    raise(number);
  }
  caught.is_passing_on = false;
}

/// The program may have set a handler of its own since the last call, or restored the default.
void catch_requests_to_stop() {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  for (CaughtSignal& caught : caught_signals) {
    struct sigaction current{};
    sigaction(caught.number, nullptr, &current);
    if (current.sa_sigaction == note_request_to_stop) continue;
    catching_process = getpid();
    caught.previous = current;
    struct sigaction action{};
    action.sa_sigaction = note_request_to_stop;
    action.sa_flags = SA_SIGINFO | SA_RESTART | SA_NODEFER;
    sigaction(caught.number, &action, nullptr);
  }
}

}  // namespace

bool has_been_asked_to_stop() {
  catch_requests_to_stop();
  return is_asked_to_stop;
}

}  // namespace roundel
