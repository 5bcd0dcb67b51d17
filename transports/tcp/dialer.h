#pragma once

#include "transports/tcp/rendezvous.h"

namespace roundel {

/// Null for an empty socket.
Connection connection_of(Socket socket);

/// Tries all of the place's addresses at once, again and again, until one admits this rank and the
/// job starts. Its error says what became of each.
Connection dial_rank_zero(const MeetingPlace& place, const std::function<std::string()>& secret,
                          Seat seat, const Patience& patience);

}  // namespace roundel
