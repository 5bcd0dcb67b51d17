#include "base/failure.h"

#include <array>

#include "base/errors.h"

namespace roundel {
namespace {

std::string describe(const Failure& failure) {
  const std::string who =
      fmt::format("rank {} ({}, pid {})", failure.rank, failure.host, failure.pid);
  const std::string& detail = failure.detail;
  switch (failure.kind) {
    case Failure::Kind::exited:
      return who + " has exited or shut Roundel down" + (detail.empty() ? "" : " " + detail);
    case Failure::Kind::failed: return who + " failed: " + detail;
    case Failure::Kind::died:
      return who + " died: it " +
             (detail.empty() ? "crashed, was killed, or ended without shutting down" : detail);
    case Failure::Kind::frozen: return who + " has " + detail;
    case Failure::Kind::unreachable:
      return who + " cannot be reached " + detail +
             "; if a firewall is in the way, open a range of ports and give it in ROUNDEL_PORTS";
    case Failure::Kind::stalled:
    case Failure::Kind::absent: break;
  }
  return detail;
}

}  // namespace

std::string_view name_of(Failure::Kind kind) {
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"exited", "failed", "died", "frozen", "unreachable", "stalled", "absent"});
  return kNames.at(static_cast<std::size_t>(kind));
}

Error error_of(Failure failure) {
  const bool is_stall = failure.kind == Failure::Kind::stalled;
  const std::string message = printable(describe(failure));
  return {is_stall ? ErrorCode::stalled : ErrorCode::peer_lost, message,
          std::make_shared<const Failure>(std::move(failure))};
}

void write_failure(Writer& writer, const Failure& failure) {
  writer.put(failure.kind).put(failure.rank).put_text(failure.host).put(failure.pid);
  writer.put_text(failure.detail);
}

Failure read_failure(Reader& reader) {
  Failure failure{reader.get<Failure::Kind>(), reader.get<int>(), std::string(reader.get_text()),
                  reader.get<int>(), std::string(reader.get_text())};
  if (failure.kind > Failure::Kind::absent) {
    fail(ErrorCode::system, "a peer reports a failure of an unknown kind");
  }
  return failure;
}

}  // namespace roundel
