#include "collectives/hierarchical/leaders.h"

#include "base/errors.h"
#include "collectives/communicator.h"
#include "collectives/hierarchical/traffic.h"

namespace roundel {

Leaders::Leaders(Communicator& comm) : comm_(comm) {
  const HostMap& hosts = comm.hosts();
  if (hosts.seat() == 0) meetings_ = tree_steps_of(hosts.host(), hosts.count());
}

Task<std::string> Leaders::merge_all(std::string message, const Merge& merge) {
  if (meetings_.empty()) message.clear();
  for (const TreeStep& meeting : meetings_) {
    const std::string theirs = co_await attend(meeting, message);
    message = meeting.is_lower() ? merge(message, theirs) : merge(theirs, message);
  }
  if (comm_.local().size() > 1) {
    std::vector<std::string> all = co_await allgather_messages(comm_.local(), std::move(message));
    message = std::move(all[0]);
  }
  const auto is_flushed = [this](const TreeStep& meeting) {
    return std::ranges::all_of(meeting.to, [this](int to) { return leader_of(to).is_flushed(); });
  };
  co_await until([&] { return std::ranges::all_of(meetings_, is_flushed); });
  co_return message;
}

bool Leaders::has_anyone_begun() {
  return std::ranges::any_of(
      meetings_, [this](const TreeStep& meeting) { return leader_of(meeting.from).is_readable(); });
}

Stream& Leaders::leader_of(int host) {
  return comm_.stream(comm_.hosts().on(host)[0], Flow::negotiation);
}

Task<std::string> Leaders::attend(const TreeStep& meeting, std::string_view message) {
  constexpr std::uint64_t kLongestMessage = 1 << 30;
  const std::uint64_t own_length = message.size();
  Traffic traffic;
  for (const int to : meeting.to) {
    traffic.send(leader_of(to)).add(&own_length, sizeof own_length).add(message.data(), own_length);
  }
  std::uint64_t length = 0;
  Transfer& incoming = traffic.receive(leader_of(meeting.from)).add(&length, sizeof length);
  while (!incoming.is_done()) co_await until([&] { return traffic.advance(); });
  if (length > kLongestMessage) fail(ErrorCode::system, "a peer's message is too long");
  std::string theirs(length, '\0');
  incoming.add(theirs.data(), length);
  co_await traffic.complete();
  co_return theirs;
}

}  // namespace roundel
