// Sends and receives on non-blocking Unix or TCP sockets.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/process.h"

namespace roundel {

/// One call of `send` or `recv`. Returns the byte count, or nothing if the connection has ended.
std::optional<std::size_t> send_some(const Descriptor& socket, std::string_view bytes);
std::optional<std::size_t> receive_some(const Descriptor& socket, std::span<char> into);
/// Appends the bytes that have arrived, up to a total of `size`, without waiting. Returns false if
/// the peer has disconnected.
bool receive_more(const Descriptor& socket, std::string& bytes, std::size_t size);

/// The functions below block. They return false, or nothing, if the peer disconnects or the
/// deadline passes.
bool wait_for_socket(const Descriptor& socket, short event, const Deadline& deadline);
bool send_bytes(const Descriptor& socket, std::string_view bytes, const Deadline& deadline);
std::optional<std::string> receive_bytes(const Descriptor& socket, std::size_t size,
                                         const Deadline& deadline);
/// Receives a string that `Writer::put_text` wrote. Also returns nothing if it is longer than
/// `max_bytes`.
std::optional<std::string> receive_frame(const Descriptor& socket, std::size_t max_bytes,
                                         const Deadline& deadline);
std::optional<std::string> receive_packet(const Descriptor& socket, std::size_t max_bytes,
                                          const Deadline& deadline);

}  // namespace roundel
