#include "runtime/process/preemption.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>

#include "runtime/process/sigterm.h"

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

/// A scheduler signals every process of a job, but a rank needs its data loader's workers in order
/// to finish its step.
bool is_meant_for_the_rank(const siginfo_t* info, pid_t rank) {
  if (info == nullptr) return false;  // Another handler has passed it on.
  const pid_t sender = info->si_pid;
  if (sender == rank || sender == getppid() || sender == getpid()) return false;
  const int earlier_errno = errno;
  const bool rank_lives = kill(rank, 0) == 0;
  errno = earlier_errno;
  return rank_lives;
}

void catch_signal(int number, void (*handler)(int, siginfo_t*, void*)) {
  struct sigaction action{};
  action.sa_sigaction = handler;
  action.sa_flags = SA_SIGINFO | SA_RESTART | SA_NODEFER;
  sigaction(number, &action, nullptr);
}

void note_request_to_stop(int number, siginfo_t* info, void* context) {
  CaughtSignal& caught = caught_signals[number == SIGTERM ? 0 : 1];
  // A handler that once replaced this one may pass the signal back.
  if (caught.is_passing_on.exchange(true)) return;
  if (getpid() == catching_process) {
    is_asked_to_stop = true;
    call(caught.previous, number, info, context);
  } else if (caught.previous.sa_handler != SIG_DFL ||
             !is_meant_for_the_rank(info, catching_process)) {
    // A forked child gets the signal's previous action, or a pool's workers could not be
    // terminated.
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
    if (SigtermWatch::is_own_handler(current.sa_handler)) current.sa_handler = SIG_DFL;
    caught.previous = current;
    catch_signal(caught.number, note_request_to_stop);
  }
}

// In a data loader's worker.
pid_t worker_rank_pid = 0;
struct sigaction loaders_sigterm{};

void filter_in_worker(int number, siginfo_t* info, void* context) {
  if (is_meant_for_the_rank(info, worker_rank_pid)) return;
  if (number == SIGTERM) call(loaders_sigterm, number, info, context);
  std::signal(number, SIG_DFL);
  raise(number);
}

}  // namespace

bool has_been_asked_to_stop() {
  catch_requests_to_stop();
  return is_asked_to_stop;
}

void roundel_outlast_preemption(int rank_pid) {
  worker_rank_pid = rank_pid;
  sigaction(SIGTERM, nullptr, &loaders_sigterm);
  catch_signal(SIGTERM, filter_in_worker);
  struct sigaction current{};
  sigaction(SIGUSR1, nullptr, &current);
  if (current.sa_handler == SIG_DFL) catch_signal(SIGUSR1, filter_in_worker);
}

}  // namespace roundel
