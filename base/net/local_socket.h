// Unix sockets in Linux's abstract namespace, which leaves no file behind. Every wait has a
// deadline.
#pragma once

#include <string>

#include "base/clock.h"
#include "base/net/socket.h"
#include "base/process.h"

namespace roundel {

Socket listen_locally(const std::string& name);

/// These try once, and accept only a peer that runs as the same user. They return an empty socket
/// on failure.
Socket connect_locally(const std::string& name);
/// A SOCK_SEQPACKET socket. Unlike the functions above, it adds no prefix to the name.
Socket connect_seqpacket(const std::string& path);

/// These pass a file descriptor. They return false, or an empty descriptor, if the peer disconnects
/// or the deadline passes.
bool send_descriptor(const Descriptor& socket, const Descriptor& sent);
Descriptor receive_descriptor(const Descriptor& socket, const Deadline& deadline);

}  // namespace roundel
