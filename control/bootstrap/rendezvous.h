// The first phase of a rendezvous, in which every rank connects to rank 0. It works over both Unix
// and TCP sockets.
#pragma once

#include <functional>
#include <vector>

#include "control/connect/acceptor.h"
#include "control/connect/dialer.h"
#include "control/connect/encrypted_socket.h"

namespace roundel {

struct RankAndSize {
  int rank = 0;
  int size = 1;
};

/// The listener name in rank 0's banner.
inline constexpr std::string_view kRendezvousName = "rendezvous";

/// How rank 0 listens for the other ranks.
struct RendezvousListener {
  /// The address, as error messages show it.
  std::string description;
  /// Called repeatedly. It passes each newly opened listener to the acceptor.
  std::function<void(Acceptor&)> listen;
};

/// Rank 0's side. Returns the connections to ranks 1 and up once all have connected. Until then, a
/// rank that disconnects may connect again.
std::vector<EncryptedSocket> accept_ranks(const RendezvousListener& listener, const Key& key,
                                          int size, const Deadline& deadline);

/// The options with which a rank dials rank 0, which may not be listening yet.
Dialer::Options rank_zero_dial_options(RankAndSize rank_and_size, std::function<Key()> key,
                                       Seconds max_backoff);

/// The other ranks' side, after connecting. Waits until all ranks have connected, and throws if
/// they do not. Returns nothing if rank 0 disconnects.
std::optional<EncryptedSocket> await_start(Connection connection, const Deadline& deadline);

}  // namespace roundel
