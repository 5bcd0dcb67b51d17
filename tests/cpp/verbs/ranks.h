// Ranks of one process, each with a verbs fabric of its own, and socket pairs as their sideband.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/process.h"
#include "transports/verbs/module.h"

namespace roundel::verbs {

/// The module as it is installed, loaded at run time.
const VerbsModule& built_module();

/// Carries a few bytes at a time, so that endpoints arrive in pieces.
class Sideband final : public Fabric {
 public:
  std::unique_ptr<Stream> open(int peer, int tag) override;
  bool prepare_to_sleep(std::vector<pollfd>& watched) override;

  /// This side knows the other as `peer`, and is known to it as `self`.
  void link(int peer, Sideband& other, int self);

  std::map<int, Descriptor> sockets;

 private:
  std::vector<pollfd> awaited_;
};

struct Rank {
  /// Repeats `step` until it returns true, and sleeps in between as the runtime would. Returns how
  /// often it slept. A sleep that nothing ends within `deadline` is a lost wake-up, and throws.
  int wait_until(const std::function<bool()>& step, std::chrono::seconds deadline = kPatience);
  /// Returns whether something ended the sleep.
  bool sleep(std::chrono::milliseconds limit);

  void write(Stream& stream, std::string_view bytes);
  std::string read(Stream& stream, std::size_t size);

  static constexpr std::chrono::seconds kPatience{60};
  Sideband sideband;
  std::unique_ptr<Fabric> fabric;
};

struct RankAndSize {
  std::string device;
  int expected_peers = 1;
};

std::vector<Rank> seat_ranks(const std::vector<RankAndSize>& seats);

/// Runs `body` for each index on a thread of its own, and passes the first exception on.
void in_parallel(std::size_t count, const std::function<void(int)>& body);

std::size_t try_write(Stream& stream, std::string_view bytes);
std::string noise(std::size_t size, unsigned seed);

}  // namespace roundel::verbs
