// A network for very many ranks that are threads, which counts what each of them does.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "base/process.h"
#include "transports/fabric.h"

namespace roundel::test {

/// What one rank has done on the network.
struct Usage {
  /// Calls that wrote something. No write is cut short, so each is a whole message.
  std::int64_t messages = 0;
  std::int64_t bytes_out = 0;
  std::int64_t bytes_in = 0;
};

/// Unlike `Network`, it is well-behaved: it takes any write at once, and wakes the reader.
class MeteredNetwork {
 public:
  struct Reading {
    Usage negotiation;
    Usage data;
    /// How many have been opened since the start.
    std::int64_t streams = 0;
  };

  explicit MeteredNetwork(int ranks) : ports_(ranks) {}

  /// The network must outlive its fabrics.
  std::unique_ptr<Fabric> fabric(int rank);
  /// A rank's usage since the last reading.
  Reading read_meter(int rank);

 private:
  class Endpoint;
  class Wire;

  struct Port {
    Port();

    std::mutex mutex;
    Descriptor bell;
    /// By sender and tag.
    std::map<std::pair<int, int>, std::deque<std::string>> inboxes;
    Reading meter;
  };

  std::deque<Port> ports_;
};

}  // namespace roundel::test
