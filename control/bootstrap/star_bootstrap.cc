#include "control/bootstrap/star_bootstrap.h"

#include "base/errors.h"
#include "base/failure.h"
#include "base/wire.h"
#include "control/bootstrap/rendezvous_messages.h"

namespace roundel {

std::vector<std::string> StarBootstrap::allgather(const std::string& message) {
  if (rank() != 0) {
    send(0, message);
    return decode_messages(receive(0), size());
  }
  Writer all;
  all.put_text(message);
  for (int member = 1; member < size(); ++member) all.put_text(receive(member));
  for (int member = 1; member < size(); ++member) send(member, all.view());
  return decode_messages(all.view(), size());
}

void StarBootstrap::send(int member, std::string_view message) {
  if (!connection_to(member).send(message, deadline_)) fail_for_rank(member);
}

std::string StarBootstrap::receive(int member) {
  constexpr std::size_t kMaxMessageBytes = 64 << 20;
  std::optional<std::string> message = connection_to(member).receive(kMaxMessageBytes, deadline_);
  if (!message) fail_for_rank(member);
  return std::move(*message);
}

void StarBootstrap::fail_for_rank(int member) const {
  const char* what = Clock::now() >= deadline_.time
                         ? "did not answer within ROUNDEL_START_TIMEOUT"
                         : "broke off during start-up; its own error says why";
  throw error_of({.kind = Failure::Kind::absent,
                  .rank = member,
                  .detail = fmt::format("rank {} {}", member, what)});
}

}  // namespace roundel
