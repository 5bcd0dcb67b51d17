#include "runtime/preemption.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <csignal>

namespace roundel {
namespace {

struct CaughtSignal {
  int number;
  struct sigaction previous;
};

// Signals belong to the process, and not to one runtime.
std::array<CaughtSignal, 2> caught_signals{{{SIGTERM, {}}, {SIGUSR1, {}}}};
std::atomic<bool> is_asked_to_stop = false;

void note_request_to_stop(int number, siginfo_t* info, void* context) {
  is_asked_to_stop = true;
  for (const auto& [caught, previous] : caught_signals) {
    if (caught != number || previous.sa_handler == SIG_DFL || previous.sa_handler == SIG_IGN)
      continue;
    if ((previous.sa_flags & SA_SIGINFO) != 0) {
      previous.sa_sigaction(number, info, context);
    } else {
      previous.sa_handler(number);
    }
  }
}

/// Or a pool of forked workers could no longer be terminated.
void release_signals_in_child() {
  for (const auto& [number, previous] : caught_signals) {
    struct sigaction current{};
    sigaction(number, nullptr, &current);
    if (current.sa_sigaction == note_request_to_stop) sigaction(number, &previous, nullptr);
  }
}

int catch_requests_to_stop() {
  struct sigaction action{};
  action.sa_sigaction = note_request_to_stop;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (auto& [number, previous] : caught_signals) sigaction(number, &action, &previous);
  return pthread_atfork(nullptr, nullptr, release_signals_in_child);
}

}  // namespace

bool has_been_asked_to_stop() {
  [[maybe_unused]] static const int once = catch_requests_to_stop();
  return is_asked_to_stop;
}

}  // namespace roundel
