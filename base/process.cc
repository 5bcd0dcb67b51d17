#include "base/process.h"

#include <pthread.h>
#include <sys/random.h>
#include <sys/utsname.h>

#include <array>
#include <csignal>
#include <cstdint>
#include <cstdlib>

#include "base/errors.h"

namespace roundel {

int fork_generation() {
  static int generation = 0;
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { ++generation; });
  return generation;
}

std::string this_hostname() {
  utsname system{};
  uname(&system);
  return system.nodename;
}

std::string random_token() {
  std::array<std::uint64_t, 2> words{};
  check_system(getrandom(words.data(), sizeof words, 0), "get random bytes");
  return fmt::format("{:016x}{:016x}", words[0], words[1]);
}

void let_peer_exit_first() {
  static const int generation = fork_generation();
  [[maybe_unused]] static const int registered = on_exit(
      [](int status, void* /*unused*/) {
        if (status != 0 && generation == fork_generation()) sleep(1);
      },
      nullptr);
}

void become_helper_thread(const char* name) {
  pthread_setname_np(pthread_self(), name);
  sigset_t signals;
  sigfillset(&signals);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigdelset(&signals, fault);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace roundel
