#pragma once

#include <functional>
#include <list>

#include "base/net/reactor.h"
#include "control/connect/handshake.h"

namespace roundel {

/// Makes one connection to a listener, which may be at any of several addresses. It calls them side
/// by side, and shakes hands with one at a time, so that the listener never gets two connections.
class Dialer {
 public:
  struct Options {
    std::string listener_name;
    Hello hello;
    /// Called only once a listener has answered, which may have had to write the key's file first.
    std::function<Key()> key;
    /// For each message of the handshake.
    Seconds answer_time;
    /// If set, an address is called again and again, with pauses that grow to this length.
    std::optional<Seconds> longest_pause{};
  };
  /// The calls to one address.
  struct Attempt {
    std::string address;
    /// Begins to connect.
    std::function<Socket()> connect;
    /// Empty once it has succeeded.
    std::string problem = "no answer";
    bool has_other_key = false;
    std::optional<Strand> strand{};
  };

  Dialer(Reactor& reactor, Options options) : reactor_(reactor), options_(std::move(options)) {}

  void add(std::string address, std::function<Socket()> connect);
  /// The condition to wait for on the reactor: there is a connection, or every address has failed.
  bool is_over();
  std::optional<Connection> take() { return std::exchange(connection_, std::nullopt); }

  /// In the order in which they were added.
  const std::list<Attempt>& attempts() const { return attempts_; }
  /// Whether every address has answered with another key.
  bool is_refused() const;
  /// Such as "10.0.0.1: Connection refused; 10.1.0.1: no answer".
  std::string problems() const;

 private:
  Task<> keep_calling(Attempt& attempt);
  /// Nothing unless the right listener answers.
  Task<std::optional<std::string>> read_challenge(Attempt& attempt, const Socket& socket);
  Task<> shake_hands(Attempt& attempt, Socket socket, std::string challenge);

  Reactor& reactor_;
  Options options_;
  std::list<Attempt> attempts_;
  bool is_shaking_hands_ = false;
  std::optional<Connection> connection_;
};

}  // namespace roundel
