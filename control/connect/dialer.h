#pragma once

#include <functional>
#include <list>

#include "base/net/reactor.h"
#include "control/connect/handshake.h"

namespace roundel {

/// Makes one authenticated connection to a listener that may be at any of several addresses. It
/// connects to them concurrently, but runs one handshake at a time, so that the listener never
/// accepts two connections.
class Dialer {
 public:
  struct Options {
    std::string listener_name;
    Hello hello;
    /// Called only after a listener has answered, since the listener may have to create the key's
    /// file first.
    std::function<Key()> key;
    /// The timeout for each message of the handshake.
    Seconds reply_timeout;
    /// If set, each address is retried indefinitely, with exponential backoff up to this delay.
    std::optional<Seconds> max_backoff{};
  };
  /// The state of dialing one address.
  struct Attempt {
    std::string address;
    /// Starts a non-blocking connect.
    std::function<Socket()> connect;
    /// The last error. Empty after success.
    std::string problem = "no answer";
    bool has_other_key = false;
    std::optional<Strand> strand{};
  };

  Dialer(Reactor& reactor, Options options) : reactor_(reactor), options_(std::move(options)) {}

  void add(std::string address, std::function<Socket()> connect);
  /// The condition to wait for on the reactor: true once there is a connection, or every address
  /// has failed.
  bool is_over();
  std::optional<Connection> take() { return std::exchange(connection_, std::nullopt); }

  /// In the order in which they were added.
  const std::list<Attempt>& attempts() const { return attempts_; }
  /// Whether the listener at every address has a different key.
  bool is_refused() const;
  /// Such as "10.0.0.1: Connection refused; 10.1.0.1: no answer".
  std::string problems() const;

 private:
  Task<> dial_with_retries(Attempt& attempt);
  /// Returns nothing unless the expected listener answers.
  Task<std::optional<std::string>> read_challenge(Attempt& attempt, const Socket& socket);
  Task<> run_handshake(Attempt& attempt, Socket socket, std::string challenge);

  Reactor& reactor_;
  Options options_;
  std::list<Attempt> attempts_;
  bool is_in_handshake_ = false;
  std::optional<Connection> connection_;
};

}  // namespace roundel
