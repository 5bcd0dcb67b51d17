#pragma once

#include <pthread.h>

#include <future>
#include <thread>

#include "control/health/shm_heartbeat.h"

namespace roundel {

/// Shows other processes that this one is alive, by holding a robust mutex in shared memory. The
/// kernel marks the mutex when the process dies. Unlike a socket, it is not kept alive by a forked
/// child.
class LivenessLock {
 public:
  /// The thread that holds the mutex also drives `heartbeat`.
  LivenessLock(pthread_mutex_t& mutex, ShmHeartbeat& heartbeat);
  LivenessLock(const LivenessLock&) = delete;
  LivenessLock& operator=(const LivenessLock&) = delete;
  ~LivenessLock();

  /// Whether the holder has died or released the mutex.
  static bool is_abandoned(pthread_mutex_t& mutex);

 private:
  std::promise<void> release_;
  std::thread holder_;
};

}  // namespace roundel
