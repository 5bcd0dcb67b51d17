#include "transports/liveness/agent_client.h"

#include <sstream>

#include "base/errors.h"
#include "base/failure.h"
#include "transports/local_socket.h"
#include "transports/socket_io.h"

namespace roundel {
namespace {

constexpr Seconds kAgentPatience{0.3};

/// Both do nothing without a launcher.
Socket call_agent(const std::string& name) {
  return name.empty() ? Socket() : connect_for_packets(name);
}

void tell_agent(const Socket& socket, std::string_view packet) {
  if (!socket) return;
  send_bytes(socket.descriptor(), packet.substr(0, kLongestPacket),
             {after(kAgentPatience), nullptr});
}

}  // namespace

std::string report_packet(int rank, const Error& error) {
  if (error.code() != ErrorCode::peer_lost) return fmt::format("failed {}\n{}", rank, error.what());
  const Failure cause = error.failure() ? *error.failure() : Failure{Failure::Kind::absent};
  return fmt::format("lost {} {} {} {}\n{}", rank, cause.rank, cause.pid, name_of(cause.kind),
                     error.what());
}

AgentClient::AgentClient(const Topology& topology, const std::string& name)
    : topology_(topology), socket_(call_agent(name)) {
  tell_agent(socket_, fmt::format("hello {} {}\n", topology.rank, topology.self().pid));
}

// The agent knows a rank by its process.
void AgentClient::report_false_start(const std::string& name, const Error& error) {
  tell_agent(call_agent(name), report_packet(-1, error));
}

void AgentClient::report(const Error& error) const {
  tell_agent(socket_, report_packet(topology_.rank, error));
}

void AgentClient::note(std::string_view text) const {
  tell_agent(socket_, fmt::format("note {}\n{}", topology_.rank, text));
}

std::optional<std::string> AgentClient::ask_how_it_ended(int rank) const {
  if (!socket_) return std::nullopt;
  const std::string header = fmt::format("ended {} {}\n", rank, topology_.peers[rank].pid);
  const Patience patience{after(kAgentPatience), nullptr};
  while (const auto packet = receive_packet(socket_.descriptor(), kLongestPacket, patience)) {
    if (packet->starts_with(header)) return packet->substr(header.size());
  }
  return std::nullopt;
}

RollCall::RollCall(const std::string& name, int rank, int size)
    : socket_(call_agent(name)), rank_(rank), size_(size) {}

void RollCall::check() const {
  std::string packet;
  if (!socket_ || !receive_more(socket_.descriptor(), packet, kLongestPacket)) return;
  std::istringstream words(packet);
  std::string kind;
  int size = 0;
  Failure failure{Failure::Kind::absent};
  words >> kind >> size >> failure.rank;
  // The size tells the launcher's job from one that the program has put together itself.
  if (kind != "absent" || size != size_) return;
  failure.detail = fmt::format("{} while rank {} waited for it in init",
                               packet.substr(packet.find('\n') + 1), rank_);
  throw error_of(std::move(failure));
}

}  // namespace roundel
