// How the members of a job get connected to rank 0, and strangers do not, on any kind of socket.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/process.h"
#include "transports/meeting/greeting.h"

namespace roundel {

/// A connected socket, whichever class owns it.
using Connection = std::shared_ptr<const Descriptor>;

struct Entrance {
  const Descriptor& listener;
  /// Does not wait. Null if there is nobody to let in.
  std::function<Connection()> accept;
  /// Where it is, for messages.
  std::string place;
};

/// Rank 0's side. Returns the connections by rank once all have come. Until then, a member that
/// goes away may come again.
std::vector<Connection> admit_members(const Entrance& entrance, const std::string& secret, int size,
                                      const Patience& patience);

enum class Admission : std::uint8_t { granted, wrong_secret, cut_off };

/// A member's side, once it has read the banner. Waits until all ranks have come, and throws if
/// they do not.
Admission ask_for_admission(const Descriptor& socket, const std::string& secret, Seat seat,
                            const Patience& patience);

}  // namespace roundel
