#pragma once

#include <functional>
#include <optional>
#include <utility>

#include "base/process.h"
#include "base/settings.h"
#include "transports/tcp/address.h"

namespace roundel {

/// A non-blocking TCP socket that a forked child does not keep. If a data loader's worker did, a
/// rank's death would go unnoticed.
class Socket {
 public:
  Socket() = default;
  Socket(Socket&& other) noexcept = default;
  Socket& operator=(Socket&& other) noexcept = default;
  ~Socket();

  /// On the first free port of the range, for both IPv4 and IPv6. Nothing if all are taken.
  static Socket listen(PortRange ports, bool loopback_only);
  /// Only begins to connect. Once the socket is writable, `error` tells how that went.
  static Socket connect(const IpAddress& address, int port);
  /// Takes what `open` returns, which may be -1.
  static Socket adopt(const std::function<int()>& open);
  /// Nothing if no connection is waiting.
  Socket accept() const;

  /// The errno of a failed `connect`, or 0.
  int error() const;
  int port() const;
  const Descriptor& descriptor() const { return descriptor_; }
  int get() const { return descriptor_.get(); }
  explicit operator bool() const { return static_cast<bool>(descriptor_); }

 private:
  Descriptor descriptor_;
  int early_error_ = 0;
};

}  // namespace roundel
