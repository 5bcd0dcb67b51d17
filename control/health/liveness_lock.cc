#include "control/health/liveness_lock.h"

#include <cerrno>

#include "base/process.h"

namespace roundel {

LivenessLock::LivenessLock(pthread_mutex_t& mutex, ShmHeartbeat& heartbeat) {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&mutex, &attributes);
  pthread_mutexattr_destroy(&attributes);

  // A dedicated thread holds the mutex, since the program's own threads may exit at any time.
  std::promise<void> holding;
  const std::future<void> held = holding.get_future();
  holder_ = std::thread([&mutex, &heartbeat, holding = std::move(holding),
                         released = release_.get_future()]() mutable {
    become_helper_thread("roundel-alive");
    pthread_mutex_lock(&mutex);
    holding.set_value();
    while (released.wait_for(heartbeat.interval()) == std::future_status::timeout) heartbeat.beat();
    pthread_mutex_unlock(&mutex);
  });
  held.wait();
}

LivenessLock::~LivenessLock() {
  release_.set_value();
  holder_.join();
}

bool LivenessLock::is_abandoned(pthread_mutex_t& mutex) {
  const int result = pthread_mutex_trylock(&mutex);
  if (result == EOWNERDEAD) pthread_mutex_consistent(&mutex);
  if (result != EBUSY) pthread_mutex_unlock(&mutex);
  return result != EBUSY;
}

}  // namespace roundel
