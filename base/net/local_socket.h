// Sockets in Linux's abstract namespace, which leave no file behind. Every wait is bounded.
#pragma once

#include <string>

#include "base/clock.h"
#include "base/net/socket.h"
#include "base/process.h"

namespace roundel {

Socket listen_locally(const std::string& name);

/// Both try once, and talk only to processes of the same user. They return no socket otherwise.
Socket connect_locally(const std::string& name);
/// Under exactly that name.
Socket connect_for_packets(const std::string& path);

/// They give false, or no descriptor, if the peer has hung up or patience runs out.
bool send_descriptor(const Descriptor& socket, const Descriptor& sent);
Descriptor receive_descriptor(const Descriptor& socket, const Deadline& deadline);

}  // namespace roundel
