// The protocol by which a rank and the launcher's agent on its host report failures to each other.
// The rank knows why it failed, and the agent knows how a process exited. Each packet is a header
// line followed by free text. The headers are:
//
//     from the rank    hello RANK PID | failed RANK | note RANK
//                      lost RANK CULPRIT CULPRITS_PID KIND
//     from the agent   ended RANK PID | absent SIZE RANK
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "base/net/socket.h"
#include "control/topology/topology.h"

namespace roundel {

inline constexpr std::size_t kMaxPacketBytes = 32 << 10;

/// A packet from the agent. A missing header word reads as an empty string, or as the number -1.
struct AgentPacket {
  static AgentPacket decode(std::string_view packet);

  int number(std::size_t index) const;

  std::string kind;
  std::array<std::string, 2> words{};
  std::string text{};
};

/// Builds the packet that reports `error` on `rank`, including which rank caused it.
std::string report_packet(int rank, const Error& error);

/// Returns an empty socket if there is no launcher. Until this process sends a packet, the agent
/// assumes that it is waiting in `init`.
Socket connect_to_agent(const std::string& name);

/// A rank's connection to its agent. `name` is ROUNDEL_LAUNCHER. Outside `roundel run` there is no
/// agent, and every call does nothing.
class AgentClient {
 public:
  AgentClient(const Topology& topology, const std::string& name);

  /// Reports an error in `init`, before this process knows its rank.
  static void report_init_failure(const std::string& name, const Error& error);
  void report(const Error& error) const;
  /// Sends a sentence for the launcher's summary.
  void note(std::string_view text) const;
  /// Returns text such as "was killed by signal 9 (Killed)". It waits briefly for the agent to
  /// report it.
  std::optional<std::string> query_exit_reason(int rank) const;

 private:
  const Topology& topology_;
  Socket socket_;
};

/// Aborts a rendezvous early. It needs every rank, so it cannot succeed once the launcher has seen
/// one exit.
class RankExitCheck {
 public:
  RankExitCheck(const std::string& name, int rank, int size);

  /// Throws `peer_lost` if a rank has exited. It does not block.
  void check() const;

 private:
  Socket socket_;
  int rank_;
  int size_;
};

}  // namespace roundel
