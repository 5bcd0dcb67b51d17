#include "control/health/lifeline.h"

#include <cerrno>

#include "base/process.h"

namespace roundel {

Lifeline::Lifeline(pthread_mutex_t& mutex, Pulse& pulse) {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&mutex, &attributes);
  pthread_mutexattr_destroy(&attributes);

  // A mutex belongs to a thread, and the program's own threads may end at any time.
  std::promise<void> holding;
  const std::future<void> held = holding.get_future();
  holder_ = std::thread(
      [&mutex, &pulse, holding = std::move(holding), released = release_.get_future()]() mutable {
        become_helper_thread("roundel-alive");
        pthread_mutex_lock(&mutex);
        holding.set_value();
        while (released.wait_for(pulse.interval()) == std::future_status::timeout) pulse.beat();
        pthread_mutex_unlock(&mutex);
      });
  held.wait();
}

Lifeline::~Lifeline() {
  release_.set_value();
  holder_.join();
}

bool Lifeline::is_cut(pthread_mutex_t& mutex) {
  const int result = pthread_mutex_trylock(&mutex);
  if (result == EOWNERDEAD) pthread_mutex_consistent(&mutex);
  if (result != EBUSY) pthread_mutex_unlock(&mutex);
  return result != EBUSY;
}

}  // namespace roundel
