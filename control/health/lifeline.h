#pragma once

#include <pthread.h>

#include <future>
#include <thread>

#include "control/health/pulse.h"

namespace roundel {

/// Shows other processes that this one is alive, by holding a robust mutex in shared memory. The
/// kernel marks the mutex when the process dies. Unlike a socket, a forked child does not keep it.
class Lifeline {
 public:
  /// The thread that holds the mutex also keeps the pulse beating.
  Lifeline(pthread_mutex_t& mutex, Pulse& pulse);
  Lifeline(const Lifeline&) = delete;
  Lifeline& operator=(const Lifeline&) = delete;
  ~Lifeline();

  /// Whether the holder is gone, in whatever way.
  static bool is_cut(pthread_mutex_t& mutex);

 private:
  std::promise<void> release_;
  std::thread holder_;
};

}  // namespace roundel
