// How the members of a job get connected to rank 0, on any kind of socket.
#pragma once

#include <functional>
#include <vector>

#include "control/connect/acceptor.h"
#include "control/connect/dialer.h"
#include "control/connect/encrypted_socket.h"

namespace roundel {

/// A rank's place in its job.
struct RankAndSize {
  int rank = 0;
  int size = 1;
};

/// The name in rank 0's banner.
inline constexpr std::string_view kRendezvousName = "rendezvous";

struct Entrance {
  /// Where it is, for messages.
  std::string place;
  /// Called again and again. It has the acceptor serve each listener that is new.
  std::function<void(Acceptor&)> listen;
};

/// Rank 0's side. Returns the connections to ranks 1 and up once all have come. Until then, a
/// member that goes away may come again.
std::vector<EncryptedSocket> admit_members(const Entrance& entrance, const Key& key, int size,
                                           const Deadline& deadline);

/// How a member calls rank 0, which may not be listening yet.
Dialer::Options calling_rank_zero(RankAndSize seat, std::function<Key()> key,
                                  Seconds longest_pause);

/// A member's side, once it is connected. Waits until all ranks have come, and throws if they do
/// not. Returns nothing if rank 0 hangs up.
std::optional<EncryptedSocket> await_start(Connection connection, const Deadline& deadline);

}  // namespace roundel
