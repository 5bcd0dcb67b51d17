#include "transports/local_group.h"

#include "base/errors.h"
#include "transports/local_socket.h"
#include "transports/socket_io.h"

namespace roundel {

LocalGroup::LocalGroup(const std::string& name, const std::string& secret, int rank, int size,
                       const Patience& patience)
    : Star({rank, size}, patience) {
  if (size == 1) return;
  if (rank != 0) {
    connect({join(name, secret)});
    return;
  }
  const Descriptor listener = listen_locally(name);
  const auto accept = [&]() -> Connection {
    Descriptor socket = accept_locally(listener);
    return socket ? std::make_shared<Descriptor>(std::move(socket)) : nullptr;
  };
  connect(admit_members({listener, accept, "this machine's rendezvous"}, secret, size, patience));
}

Connection LocalGroup::join(const std::string& name, const std::string& secret) const {
  Descriptor socket = connect_locally(name, patience());
  if (!socket || receive_bytes(socket, kRendezvousBanner.size(), patience()) != kRendezvousBanner) {
    give_up_on(0);
  }
  const Admission admission = ask_for_admission(socket, secret, {rank(), size()}, patience());
  if (admission == Admission::wrong_secret) {
    fail(ErrorCode::peer_lost, "rank 0 turned this rank away: they differ in ROUNDEL_SECRET");
  }
  if (admission == Admission::cut_off) give_up_on(0);
  return std::make_shared<Descriptor>(std::move(socket));
}

Descriptor LocalGroup::share(Descriptor descriptor) {
  if (rank() != 0) {
    descriptor = receive_descriptor(socket_to(0), patience());
    if (!descriptor) give_up_on(0);
    return descriptor;
  }
  for (int member = 1; member < size(); ++member) {
    if (!send_descriptor(socket_to(member), descriptor)) give_up_on(member);
  }
  return descriptor;
}

}  // namespace roundel
