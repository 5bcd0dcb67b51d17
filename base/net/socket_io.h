// Bytes through a non-blocking socket, be it local or TCP.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/process.h"

namespace roundel {

/// One call of `send` or `recv`: the bytes moved, or nothing if the connection is over.
std::optional<std::size_t> send_some(const Descriptor& socket, std::string_view bytes);
std::optional<std::size_t> receive_some(const Descriptor& socket, std::span<char> into);
/// Appends what has arrived, up to `size` bytes in all, without waiting. False if the peer hung up.
bool receive_more(const Descriptor& socket, std::string& bytes, std::size_t size);

/// The rest wait. They return false, or nothing, if the peer hangs up or patience runs out.
bool wait_for_socket(const Descriptor& socket, short event, const Deadline& deadline);
bool send_bytes(const Descriptor& socket, std::string_view bytes, const Deadline& deadline);
std::optional<std::string> receive_bytes(const Descriptor& socket, std::size_t size,
                                         const Deadline& deadline);
/// What `Writer::put_text` wrote. Nothing, too, if it is longer than `longest`.
std::optional<std::string> receive_frame(const Descriptor& socket, std::size_t longest,
                                         const Deadline& deadline);
std::optional<std::string> receive_packet(const Descriptor& socket, std::size_t longest,
                                          const Deadline& deadline);

}  // namespace roundel
