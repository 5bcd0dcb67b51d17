#include "control/bootstrap/local_rendezvous.h"

#include "base/errors.h"
#include "base/net/local_socket.h"

namespace roundel {

LocalRendezvous::LocalRendezvous(const std::string& name, const Key& key, int rank, int size,
                                 const Deadline& deadline)
    : StarBootstrap({rank, size}, deadline) {
  if (size == 1) return;
  if (rank != 0) {
    connect(join(name, key));
    return;
  }
  const Socket listener = listen_locally(name);
  const auto listen = [&, is_served = false](Acceptor& acceptor) mutable {
    if (!std::exchange(is_served, true)) acceptor.serve(listener);
  };
  connect(accept_ranks({"this machine's rendezvous", listen}, key, size, deadline));
}

EncryptedSocket LocalRendezvous::join(const std::string& name, const Key& key) const {
  constexpr Seconds kMaxBackoff{0.004};
  Reactor reactor;
  Dialer dialer(reactor,
                rank_zero_dial_options({rank(), size()}, [&] { return key; }, kMaxBackoff));
  dialer.add(name, [&] { return connect_locally(name); });
  reactor.run_until([&] { return dialer.is_over() || dialer.is_refused(); }, deadline());
  if (dialer.is_refused()) {
    fail(ErrorCode::peer_lost, "rank 0 turned this rank away: they differ in ROUNDEL_SECRET");
  }
  std::optional<Connection> connection = dialer.take();
  auto socket = connection ? await_start(std::move(*connection), deadline()) : std::nullopt;
  if (!socket) fail_for_rank(0);
  return std::move(*socket);
}

Descriptor LocalRendezvous::share(Descriptor descriptor) {
  if (rank() != 0) {
    descriptor = receive_descriptor(connection_to(0).socket().descriptor(), deadline());
    if (!descriptor) fail_for_rank(0);
    return descriptor;
  }
  for (int member = 1; member < size(); ++member) {
    if (!send_descriptor(connection_to(member).socket().descriptor(), descriptor)) {
      fail_for_rank(member);
    }
  }
  return descriptor;
}

}  // namespace roundel
