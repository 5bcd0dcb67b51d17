// Sockets in Linux's abstract namespace, which leave no file behind. Every wait is bounded.
#pragma once

#include <optional>
#include <string>
#include <string_view>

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

/// Appends what has arrived, up to `size` bytes in all, without waiting. False if the peer hung up.
bool receive_more(const Descriptor& socket, std::string& bytes, std::size_t size);

/// These return false, or nothing, if the peer hangs up or patience runs out.
bool send_bytes(const Descriptor& socket, std::string_view bytes, const Patience& patience);
std::optional<std::string> receive_bytes(const Descriptor& socket, std::size_t size,
                                         const Patience& patience);
/// What `Writer::put_text` wrote. Nothing, too, if it is longer than `longest`.
std::optional<std::string> receive_frame(const Descriptor& socket, std::size_t longest,
                                         const Patience& patience);
std::optional<std::string> receive_packet(const Descriptor& socket, std::size_t longest,
                                          const Patience& patience);
bool send_descriptor(const Descriptor& socket, const Descriptor& sent);
Descriptor receive_descriptor(const Descriptor& socket, const Patience& patience);

}  // namespace roundel
