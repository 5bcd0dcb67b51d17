#include "transports/liveness/launcher_line.h"

#include "transports/departure.h"
#include "transports/local_socket.h"
#include "transports/socket_io.h"

namespace roundel {
namespace {

constexpr Seconds kLauncherPatience{0.3};

/// Both do nothing without a launcher.
Descriptor call_launcher(const std::string& name) {
  return name.empty() ? Descriptor() : connect_for_packets(name);
}

void tell_launcher(const Descriptor& socket, std::string_view packet) {
  if (!socket) return;
  send_bytes(socket, packet.substr(0, kLongestPacket), {after(kLauncherPatience), nullptr});
}

}  // namespace

std::string loss_packet(int rank, const Error& loss) {
  return fmt::format("lost {} {}\n{}", rank, culprit_of(loss), loss.what());
}

LauncherLine::LauncherLine(const Topology& topology, const std::string& name)
    : topology_(topology), socket_(call_launcher(name)) {
  tell_launcher(socket_, fmt::format("hello {} {}\n", topology.rank, topology.self().pid));
}

void LauncherLine::report(const Error& error) const {
  tell_launcher(socket_, error.code() == ErrorCode::peer_lost
                             ? loss_packet(topology_.rank, error)
                             : fmt::format("failed {}\n{}", topology_.rank, error.what()));
}

void LauncherLine::note(std::string_view text) const {
  tell_launcher(socket_, fmt::format("note {}\n{}", topology_.rank, text));
}

std::optional<std::string> LauncherLine::ask_fate(int rank) const {
  if (!socket_) return std::nullopt;
  const std::string header = fmt::format("ended {} {}\n", rank, topology_.peers[rank].pid);
  const Patience patience{after(kLauncherPatience), nullptr};
  while (const auto packet = receive_packet(socket_, kLongestPacket, patience)) {
    if (packet->starts_with(header)) return packet->substr(header.size());
  }
  return std::nullopt;
}

RollCall::RollCall(const std::string& name, int rank, int size)
    : socket_(call_launcher(name)), rank_(rank), size_(size) {}

void RollCall::check() const {
  // The size tells the launcher's job from one that the program has put together itself.
  const std::string header = fmt::format("absent {}\n", size_);
  std::string packet;
  if (!socket_ || !receive_more(socket_, packet, kLongestPacket) || !packet.starts_with(header)) {
    return;
  }
  const Error loss = make_error(ErrorCode::peer_lost, "{} while rank {} waited for it in init",
                                packet.substr(header.size()), rank_);
  tell_launcher(socket_, loss_packet(rank_, loss));
  throw Error(loss);
}

}  // namespace roundel
