#include "control/agent/agent_client.h"

#include <charconv>
#include <sstream>

#include "base/errors.h"
#include "base/failure.h"
#include "base/net/local_socket.h"
#include "base/net/socket_io.h"

namespace roundel {
namespace {

constexpr Seconds kAgentTimeout{0.3};

void send_to_agent(const Socket& socket, std::string_view packet) {
  if (!socket) return;
  send_bytes(socket.descriptor(), packet.substr(0, kMaxPacketBytes),
             {after(kAgentTimeout), nullptr});
}

}  // namespace

Socket connect_to_agent(const std::string& name) {
  return name.empty() ? Socket() : connect_seqpacket(name);
}

AgentPacket AgentPacket::decode(std::string_view packet) {
  const std::size_t end = std::min(packet.find('\n'), packet.size());
  AgentPacket decoded{.kind = "",
                      .text = std::string(packet.substr(std::min(end + 1, packet.size())))};
  std::istringstream(std::string(packet.substr(0, end))) >> decoded.kind >> decoded.words[0] >>
      decoded.words[1];
  return decoded;
}

int AgentPacket::number(std::size_t index) const {
  int value = -1;
  const std::string& word = words.at(index);
  std::from_chars(word.data(), word.data() + word.size(), value);
  return value;
}

std::string report_packet(int rank, const Error& error) {
  if (error.code() != ErrorCode::peer_lost) return fmt::format("failed {}\n{}", rank, error.what());
  const Failure cause = error.failure() ? *error.failure() : Failure{Failure::Kind::absent};
  return fmt::format("lost {} {} {} {}\n{}", rank, cause.rank, cause.pid, name_of(cause.kind),
                     error.what());
}

AgentClient::AgentClient(const Topology& topology, const std::string& name)
    : topology_(topology), socket_(connect_to_agent(name)) {
  send_to_agent(socket_, fmt::format("hello {} {}\n", topology.rank, topology.self().pid));
}

// The rank is sent as -1, since the agent identifies it by its process.
void AgentClient::report_init_failure(const std::string& name, const Error& error) {
  send_to_agent(connect_to_agent(name), report_packet(-1, error));
}

void AgentClient::report(const Error& error) const {
  send_to_agent(socket_, report_packet(topology_.rank, error));
}

void AgentClient::note(std::string_view text) const {
  send_to_agent(socket_, fmt::format("note {}\n{}", topology_.rank, text));
}

std::optional<std::string> AgentClient::query_exit_reason(int rank) const {
  if (!socket_) return std::nullopt;
  const Deadline deadline{after(kAgentTimeout), nullptr};
  while (const auto bytes = receive_packet(socket_.descriptor(), kMaxPacketBytes, deadline)) {
    const AgentPacket packet = AgentPacket::decode(*bytes);
    if (packet.kind == "ended" && packet.number(0) == rank &&
        packet.number(1) == topology_.peers[rank].pid) {
      return packet.text;
    }
  }
  return std::nullopt;
}

RankExitCheck::RankExitCheck(const std::string& name, int rank, int size)
    : socket_(connect_to_agent(name)), rank_(rank), size_(size) {}

void RankExitCheck::check() const {
  std::string bytes;
  if (!socket_ || !receive_more(socket_.descriptor(), bytes, kMaxPacketBytes)) return;
  const AgentPacket packet = AgentPacket::decode(bytes);
  // A different size means that the program has formed a job of its own, apart from the launcher's.
  if (packet.kind != "absent" || packet.number(0) != size_) return;
  throw error_of(
      {.kind = Failure::Kind::absent,
       .rank = packet.number(1),
       .detail = fmt::format("{} while rank {} waited for it in init", packet.text, rank_)});
}

}  // namespace roundel
