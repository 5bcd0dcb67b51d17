#include "control/bootstrap/star.h"

#include "base/errors.h"
#include "base/failure.h"
#include "base/wire.h"
#include "control/bootstrap/notice.h"

namespace roundel {

std::vector<std::string> Star::allgather(const std::string& message) {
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

void Star::send(int member, std::string_view message) {
  if (!connection_to(member).send(message, deadline_)) give_up_on(member);
}

std::string Star::receive(int member) {
  constexpr std::size_t kLongestMessage = 64 << 20;
  std::optional<std::string> message = connection_to(member).receive(kLongestMessage, deadline_);
  if (!message) give_up_on(member);
  return std::move(*message);
}

void Star::give_up_on(int member) const {
  const char* what = Clock::now() >= deadline_.time
                         ? "did not answer within ROUNDEL_START_TIMEOUT"
                         : "broke off during start-up; its own error says why";
  throw error_of({.kind = Failure::Kind::absent,
                  .rank = member,
                  .detail = fmt::format("rank {} {}", member, what)});
}

}  // namespace roundel
