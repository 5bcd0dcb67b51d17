// An in-memory network for jobs with very many thread ranks, which counts each rank's traffic.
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

/// One rank's traffic.
struct Usage {
  /// The number of writes. No write is partial, so each is a whole message.
  std::int64_t messages = 0;
  std::int64_t bytes_out = 0;
  std::int64_t bytes_in = 0;
};

/// Unlike `Network`, it injects no faults: it accepts every write at once, and wakes the reader.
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
  class MemoryStream;

  struct Port {
    Port();

    std::mutex mutex;
    Descriptor event;
    /// By sender and tag.
    std::map<std::pair<int, int>, std::deque<std::string>> inboxes;
    Reading meter;
  };

  std::deque<Port> ports_;
};

}  // namespace roundel::test
