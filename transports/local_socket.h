// Sockets in Linux's abstract namespace, which leave no file behind. Every wait is bounded.
#pragma once

#include <string>

#include "base/clock.h"
#include "base/process.h"

namespace roundel {

Descriptor listen_locally(const std::string& name);
/// Both talk only to processes of the same user. They return no descriptor if none is waiting, or
/// once patience runs out.
Descriptor accept_locally(const Descriptor& listener);
Descriptor connect_locally(const std::string& name, const Patience& patience);
/// Tries once, under exactly that name.
Descriptor connect_for_packets(const std::string& path);

/// They give false, or no descriptor, if the peer has hung up or patience runs out.
bool send_descriptor(const Descriptor& socket, const Descriptor& sent);
Descriptor receive_descriptor(const Descriptor& socket, const Patience& patience);

}  // namespace roundel
