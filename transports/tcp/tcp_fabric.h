#pragma once

#include "transports/fabric_table.h"

namespace roundel {

/// Each stream is a connection of its own, which the lower rank makes when it opens the stream. So
/// there is no framing and no copy, and the kernel keeps streams out of each other's way.
OpenFabric open_tcp_fabric(const FabricContext& context);

}  // namespace roundel
