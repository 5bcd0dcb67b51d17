#include "control/bootstrap/local_rendezvous.h"

#include "base/errors.h"
#include "base/net/local_socket.h"

namespace roundel {

LocalRendezvous::LocalRendezvous(const std::string& name, const Key& key, int rank, int size,
                                 const Deadline& deadline)
    : Star({rank, size}, deadline) {
  if (size == 1) return;
  if (rank != 0) {
    connect(join(name, key));
    return;
  }
  const Socket listener = listen_locally(name);
  const auto listen = [&, is_served = false](Acceptor& acceptor) mutable {
    if (!std::exchange(is_served, true)) acceptor.serve(listener);
  };
  connect(admit_members({"this machine's rendezvous", listen}, key, size, deadline));
}

EncryptedSocket LocalRendezvous::join(const std::string& name, const Key& key) const {
  constexpr Seconds kLongestPause{0.004};
  Reactor reactor;
  Dialer dialer(reactor, calling_rank_zero({rank(), size()}, [&] { return key; }, kLongestPause));
  dialer.add(name, [&] { return connect_locally(name); });
  reactor.run_until([&] { return dialer.is_over() || dialer.is_refused(); }, deadline());
  if (dialer.is_refused()) {
    fail(ErrorCode::peer_lost, "rank 0 turned this rank away: they differ in ROUNDEL_SECRET");
  }
  std::optional<Connection> connection = dialer.take();
  auto socket = connection ? await_start(std::move(*connection), deadline()) : std::nullopt;
  if (!socket) give_up_on(0);
  return std::move(*socket);
}

Descriptor LocalRendezvous::share(Descriptor descriptor) {
  if (rank() != 0) {
    descriptor = receive_descriptor(connection_to(0).socket().descriptor(), deadline());
    if (!descriptor) give_up_on(0);
    return descriptor;
  }
  for (int member = 1; member < size(); ++member) {
    if (!send_descriptor(connection_to(member).socket().descriptor(), descriptor))
      give_up_on(member);
  }
  return descriptor;
}

}  // namespace roundel
