// How a rank and the launcher's agent on its host tell each other of failures. A rank knows why it
// fails, and the agent how a process has ended. A packet is a header line and free text:
//
//     rank    hello RANK PID | failed RANK | lost RANK CULPRIT CULPRITS_PID KIND | note RANK
//     agent   ended RANK PID | absent SIZE RANK
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include <array>
#include "base/net/socket.h"
#include "control/topology/topology.h"

namespace roundel {

inline constexpr std::size_t kLongestPacket = 32 << 10;

/// What the agent sends. A word that the header lacks is empty, and a number -1.
struct AgentPacket {
  static AgentPacket decode(std::string_view packet);

  int number(std::size_t index) const;

  std::string kind;
  std::array<std::string, 2> words{};
  std::string text{};
};

/// Says that `rank` has had the error, and whose doing it is.
std::string report_packet(int rank, const Error& error);

/// An empty socket without a launcher. Until it is written to, the agent takes this process to be
/// waiting in `init`.
Socket call_agent(const std::string& name);

/// Without `roundel run`, nothing is said or heard. `name` is ROUNDEL_LAUNCHER.
class AgentClient {
 public:
  AgentClient(const Topology& topology, const std::string& name);

  /// For an error in `init`, before this process knows its rank.
  static void report_init_failure(const std::string& name, const Error& error);
  void report(const Error& error) const;
  /// A sentence for the launcher's summary.
  void note(std::string_view text) const;
  /// Such as "was killed by signal 9 (Killed)". It waits a moment for the news.
  std::optional<std::string> ask_how_it_ended(int rank) const;

 private:
  const Topology& topology_;
  Socket socket_;
};

/// A rendezvous needs every rank, so it is hopeless once the launcher has seen one of them end.
class RollCall {
 public:
  RollCall(const std::string& name, int rank, int size);

  /// Throws `peer_lost` if a rank has ended. It does not wait.
  void check() const;

 private:
  Socket socket_;
  int rank_;
  int size_;
};

}  // namespace roundel
