// A network for ranks that are threads. It keeps no more of an order than a Link promises.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <tuple>

#include "transports/link.h"

namespace roundel::test {

/// Each message is withheld for a random number of its receiver's polls, so those of other tags and
/// peers overtake it. Like MPI, it copies some messages at once and reads others only on delivery.
class Network {
 public:
  explicit Network(std::uint32_t seed) : random_(seed) {}

  /// The network must outlive its links.
  std::unique_ptr<Link> link(int rank);
  /// From now on, every call on this rank's link throws.
  void cut(int rank);

 private:
  class Endpoint;

  struct Message {
    std::span<const std::byte> bytes;
    std::vector<std::byte> copy;
    std::uint32_t polls_left = 0;
    bool is_delivered = false;
  };

  std::mutex mutex_;
  std::mt19937 random_;
  std::set<int> cut_;
  /// By sender, receiver and tag.
  std::map<std::tuple<int, int, int>, std::deque<std::shared_ptr<Message>>> routes_;
};

}  // namespace roundel::test
