#include "runtime/process/sigterm.h"

#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <utility>

namespace roundel {
namespace {

std::atomic<int> sigterm_watches = 0;
std::atomic<pid_t> watched_process = 0;
std::atomic<bool> has_sigterm_come = false;

bool is_sigterm_handled_by(void (*handler)(int)) {
  struct sigaction current{};
  sigaction(SIGTERM, nullptr, &current);
  return current.sa_handler == handler;
}

// Writing the dump is not async-signal-safe, so the handler waits for another thread to do it. The
// wait is bounded, since the interrupted thread may hold a lock that the writer needs.
void end_after_dumps(int number) {
  // A handler that was installed later has chained to this one, and may want the program to
  // survive.
  if (!is_sigterm_handled_by(end_after_dumps)) return;
  has_sigterm_come = true;
  constexpr int kMostMilliseconds = 2000;
  constexpr int kStep = 10;
  for (int waited = 0;
       waited < kMostMilliseconds && sigterm_watches > 0 && getpid() == watched_process;
       waited += kStep) {
    poll(nullptr, 0, kStep);
  }
  signal(number, SIG_DFL);
  raise(number);
}

}  // namespace

SigtermWatch::SigtermWatch() {
  ++sigterm_watches;
  watched_process = getpid();
  if (is_sigterm_handled_by(SIG_DFL)) signal(SIGTERM, end_after_dumps);
}

bool SigtermWatch::is_own_handler(void (*handler)(int)) { return handler == end_after_dumps; }

bool SigtermWatch::is_awaited() const { return has_sigterm_come && !is_released_; }

void SigtermWatch::release() {
  if (!std::exchange(is_released_, true)) --sigterm_watches;
}

}  // namespace roundel
