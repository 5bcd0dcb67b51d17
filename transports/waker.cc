#include "transports/waker.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <array>

#include "base/errors.h"

namespace roundel {

Waker::Waker(Doorbell& doorbell)
    : epoll_(check_system(epoll_create1(EPOLL_CLOEXEC), "create an epoll set")),
      stop_(check_system(eventfd(0, EFD_CLOEXEC), "create an event")) {
  ring_for(std::array{pollfd{stop_.get(), POLLIN, 0}});
  thread_ = std::thread([this, &doorbell] {
    become_helper_thread("roundel-waker");
    std::array<epoll_event, 16> events{};
    while (true) {
      const int count = epoll_wait(epoll_.get(), events.data(), events.size(), -1);
      for (int i = 0; i < count; ++i) {
        if (events[i].data.fd == stop_.get()) return;
      }
      doorbell.ring();
    }
  });
}

Waker::~Waker() {
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void Waker::ring_for(std::span<const pollfd> watched) {
  static_assert(POLLIN == EPOLLIN && POLLOUT == EPOLLOUT);
  for (const pollfd& one : watched) {
    epoll_event event{static_cast<std::uint32_t>(one.events) | EPOLLONESHOT, {.fd = one.fd}};
    if (epoll_ctl(epoll_.get(), EPOLL_CTL_MOD, one.fd, &event) == 0) continue;
    check_system(epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, one.fd, &event), "watch a connection");
  }
}

}  // namespace roundel
