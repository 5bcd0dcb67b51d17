// Sockets in Linux's abstract namespace, which leave no file behind. Every wait is bounded.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/process.h"

namespace roundel {

Descriptor listen_locally(const std::string& name);
/// Both return no descriptor once patience runs out, and talk only to processes of the same user.
Descriptor accept_locally(const Descriptor& listener, const Patience& patience);
Descriptor connect_locally(const std::string& name, const Patience& patience);

/// These return false, or nothing, if the peer hangs up or patience runs out.
bool send_bytes(const Descriptor& socket, std::string_view bytes, const Patience& patience);
std::optional<std::string> receive_bytes(const Descriptor& socket, std::size_t size,
                                         const Patience& patience);
bool send_descriptor(const Descriptor& socket, const Descriptor& sent);
Descriptor receive_descriptor(const Descriptor& socket, const Patience& patience);

}  // namespace roundel
