#pragma once

#include <array>
#include <memory>
#include <string>
#include <string_view>

#include "transports/fabric.h"
#include "transports/verbs/protocol.h"

namespace roundel::verbs {

/// Connects two queue pairs over the sideband (an out-of-band TCP stream). Each side sends its
/// endpoint, and then one more byte once it has connected to the peer's. A frame sent before that
/// byte could reach a queue pair that is not ready yet, and exhaust its retries.
class Handshake {
 public:
  Handshake(std::unique_ptr<Stream> stream, const Endpoint& own)
      : stream_(std::move(stream)), unsent_(reinterpret_cast<const char*>(&own), sizeof own) {}

  /// Makes progress without blocking. Calls `connect` once, with the bytes of the peer's endpoint.
  void advance(auto connect) {
    if (!peer_is_ready()) {
      const bool had_endpoint = received_ >= sizeof(Endpoint);
      const iovec rest{incoming_.data() + received_, incoming_.size() - received_};
      received_ += stream_->read({&rest, 1});
      if (!had_endpoint && received_ >= sizeof(Endpoint)) {
        connect(std::string_view(incoming_.data(), sizeof(Endpoint)));
        unsent_ += '\n';
      }
    }
    if (!unsent_.empty()) {
      const iovec rest{unsent_.data(), unsent_.size()};
      unsent_.erase(0, stream_->write({&rest, 1}));
    }
    is_done_ = unsent_.empty() && stream_->is_flushed() && peer_is_ready();
  }

  bool peer_is_ready() const { return received_ == incoming_.size(); }
  bool is_done() const { return is_done_; }

 private:
  std::unique_ptr<Stream> stream_;
  std::string unsent_;
  std::array<char, sizeof(Endpoint) + 1> incoming_{};
  std::size_t received_ = 0;
  bool is_done_ = false;
};

}  // namespace roundel::verbs
