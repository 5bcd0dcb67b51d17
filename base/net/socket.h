#pragma once

#include <functional>
#include <optional>
#include <utility>

#include <span>
#include <vector>
#include "base/net/address.h"
#include "base/process.h"
#include "base/settings/settings.h"

namespace roundel {

/// A non-blocking socket that a forked child does not keep. If a data loader's worker did, a
/// rank's death would go unnoticed.
class Socket {
 public:
  Socket() = default;
  Socket(Socket&& other) noexcept = default;
  Socket& operator=(Socket&& other) noexcept = default;
  ~Socket();

  /// The default address stands for all, of IPv4 and IPv6. Nothing if the port is taken.
  static Socket listen(const IpAddress& address, int port);
  /// Only begins to connect. Once the socket is writable, `error` tells how that went.
  static Socket connect(const IpAddress& address, int port);
  /// Takes what `open` returns, which may be -1 with the reason in errno.
  static Socket adopt(const std::function<int()>& open);
  /// Nothing if no connection is waiting, or if it is a local one of another user.
  Socket accept() const;

  /// The errno of a failed `connect`, or 0.
  int error() const;
  int port() const;
  /// For a local socket: whether the process at the other end is this user's.
  bool has_own_user_as_peer() const;
  const Descriptor& descriptor() const { return descriptor_; }
  int get() const { return descriptor_.get(); }
  explicit operator bool() const { return static_cast<bool>(descriptor_); }

 private:
  Descriptor descriptor_;
  int early_error_ = 0;
};

/// A listener for each address, all on the first port of the range that is free. None if all ports
/// are taken.
std::vector<Socket> listen_on_one_port(std::span<const IpAddress> addresses, PortRange ports);

}  // namespace roundel
