#include "transports/launcher_line.h"

#include "transports/departure.h"
#include "transports/local_socket.h"
#include "transports/socket_io.h"

namespace roundel {
namespace {

constexpr Seconds kLauncherPatience{0.3};

}  // namespace

LauncherLine::LauncherLine(const Topology& topology, const std::string& name)
    : topology_(topology), socket_(name.empty() ? Descriptor() : connect_for_packets(name)) {
  say(fmt::format("hello {} {}", topology.rank, topology.self().pid), "");
}

void LauncherLine::report(const Error& error) const {
  say(error.code() == ErrorCode::peer_lost
          ? fmt::format("lost {} {}", topology_.rank, culprit_of(error))
          : fmt::format("failed {}", topology_.rank),
      error.what());
}

void LauncherLine::note(std::string_view text) const {
  say(fmt::format("note {}", topology_.rank), text);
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

void LauncherLine::say(std::string_view header, std::string_view text) const {
  if (!socket_) return;
  const std::string packet = fmt::format("{}\n{}", header, text).substr(0, kLongestPacket);
  send_bytes(socket_, packet, {after(kLauncherPatience), nullptr});
}

RollCall::RollCall(const std::string& name, int rank, int size)
    : socket_(name.empty() ? Descriptor() : connect_for_packets(name)), rank_(rank), size_(size) {}

void RollCall::check() const {
  // The size tells the launcher's job from one that the program has put together itself.
  const std::string header = fmt::format("absent {}\n", size_);
  std::string packet;
  if (!socket_ || !receive_more(socket_, packet, kLongestPacket) || !packet.starts_with(header)) {
    return;
  }
  const Error loss = make_error(ErrorCode::peer_lost, "{} while rank {} waited for it in init",
                                packet.substr(header.size()), rank_);
  send_bytes(socket_, fmt::format("lost {} {}\n{}", rank_, culprit_of(loss), loss.what()),
             {after(kLauncherPatience), nullptr});
  throw Error(loss);
}

}  // namespace roundel
