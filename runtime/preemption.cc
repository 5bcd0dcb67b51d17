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
  struct sigaction previous;
};

// Signals belong to the process, and not to one runtime.
std::array<CaughtSignal, 2> caught_signals{{{SIGTERM, {}}, {SIGUSR1, {}}}};
pid_t catching_process = 0;
std::atomic<bool> is_asked_to_stop = false;

void note_request_to_stop(int number, siginfo_t* info, void* context) {
  const struct sigaction& previous = caught_signals[number == SIGTERM ? 0 : 1].previous;
  // A forked child gets the signal as it would have, or a pool's workers could not be terminated.
  if (getpid() != catching_process) {
    sigaction(number, &previous, nullptr);
    raise(number);
    return;
  }
  is_asked_to_stop = true;
  if (previous.sa_handler == SIG_DFL || previous.sa_handler == SIG_IGN) return;
  if ((previous.sa_flags & SA_SIGINFO) != 0) {
    previous.sa_sigaction(number, info, context);
  } else {
    previous.sa_handler(number);
  }
}

void catch_requests_to_stop() {
  catching_process = getpid();
  struct sigaction action{};
  action.sa_sigaction = note_request_to_stop;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (auto& [number, previous] : caught_signals) sigaction(number, &action, &previous);
}

}  // namespace

bool has_been_asked_to_stop() {
  static std::once_flag once;
  std::call_once(once, catch_requests_to_stop);
  return is_asked_to_stop;
}

}  // namespace roundel
