#pragma once

#include <memory>
#include <vector>

#include "transports/fabric.h"

namespace roundel {

/// One stream that deals its bytes out to several in turn, for networks that cap each connection.
std::unique_ptr<Stream> stripe_over(std::vector<std::unique_ptr<Stream>> streams);

}  // namespace roundel
