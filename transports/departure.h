#pragma once

#include <string_view>

#include "base/errors.h"
#include "transports/topology.h"

namespace roundel {

/// What an operation gets when it needs a rank that has left. `reason` is empty if it left cleanly.
inline Error departure_error(const Topology& topology, int rank, std::string_view reason) {
  if (!reason.empty()) return {ErrorCode::peer_lost, std::string(reason)};
  return make_error(ErrorCode::peer_lost, "{} has exited or shut Roundel down",
                    topology.describe(rank));
}

}  // namespace roundel
