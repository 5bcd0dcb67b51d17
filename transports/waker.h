#pragma once

#include <poll.h>

#include <span>
#include <thread>

#include "base/process.h"
#include "control/topology/doorbell.h"

namespace roundel {

/// Rings the doorbell for descriptors, since no thread can sleep on those and a futex at once.
class Waker {
 public:
  explicit Waker(Doorbell& doorbell);
  Waker(const Waker&) = delete;
  Waker& operator=(const Waker&) = delete;
  ~Waker();

  /// Rings once for each of them, when it is ready.
  void ring_for(std::span<const pollfd> watched);

 private:
  Descriptor epoll_;
  Descriptor stop_;
  std::thread thread_;
};

}  // namespace roundel
