#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/process.h"
#include "transports/topology.h"

namespace roundel {

inline constexpr std::size_t kLongestPacket = 32 << 10;

/// Tells the launcher that `rank` has lost the peer which the error blames.
std::string loss_packet(int rank, const Error& loss);

/// A rank knows why it fails, and the launcher how a process has ended. Here they tell each other,
/// in packets of a header line and free text. Without `roundel run`, nothing is said or heard.
class LauncherLine {
 public:
  LauncherLine(const Topology& topology, const std::string& name);

  void report(const Error& error) const;
  /// A sentence for the launcher's summary.
  void note(std::string_view text) const;
  /// Such as "was killed by signal 9 (Killed)". It waits a moment for the news.
  std::optional<std::string> ask_fate(int rank) const;

 private:
  const Topology& topology_;
  Descriptor socket_;
};

/// A rendezvous needs every rank, so it is hopeless once the launcher has seen one of them end.
class RollCall {
 public:
  RollCall(const std::string& name, int rank, int size);

  /// Throws `peer_lost` if a rank has ended. It does not wait.
  void check() const;

 private:
  Descriptor socket_;
  int rank_;
  int size_;
};

}  // namespace roundel
