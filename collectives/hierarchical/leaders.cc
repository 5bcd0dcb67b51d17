#include "collectives/hierarchical/leaders.h"

#include "base/errors.h"
#include "collectives/communicator.h"
#include "collectives/hierarchical/transfer_group.h"

namespace roundel {

Leaders::Leaders(Communicator& comm) : comm_(comm) {
  const HostMap& hosts = comm.hosts();
  if (hosts.local_rank() == 0) steps_ = tree_steps_of(hosts.host(), hosts.count());
}

Task<std::string> Leaders::merge_all(std::string message, const Merge& merge) {
  if (steps_.empty()) message.clear();
  for (const TreeStep& step : steps_) {
    const std::string theirs = co_await exchange(step, message);
    message = step.is_lower() ? merge(message, theirs) : merge(theirs, message);
  }
  if (comm_.local().size() > 1) {
    std::vector<std::string> all = co_await allgather_messages(comm_.local(), std::move(message));
    message = std::move(all[0]);
  }
  const auto is_flushed = [this](const TreeStep& step) {
    return std::ranges::all_of(step.to, [this](int to) { return leader_of(to).is_flushed(); });
  };
  co_await until([&] { return std::ranges::all_of(steps_, is_flushed); });
  co_return message;
}

bool Leaders::anyone_posted() {
  return std::ranges::any_of(
      steps_, [this](const TreeStep& step) { return leader_of(step.from).is_readable(); });
}

Stream& Leaders::leader_of(int host) {
  return comm_.stream(comm_.hosts().on(host)[0], Flow::negotiation);
}

Task<std::string> Leaders::exchange(const TreeStep& step, std::string_view message) {
  constexpr std::uint64_t kLongestMessage = 1 << 30;
  const std::uint64_t own_length = message.size();
  TransferGroup transfers;
  for (const int to : step.to) {
    transfers.send(leader_of(to))
        .add(&own_length, sizeof own_length)
        .add(message.data(), own_length);
  }
  std::uint64_t length = 0;
  Transfer& incoming = transfers.receive(leader_of(step.from)).add(&length, sizeof length);
  while (!incoming.is_done()) co_await until([&] { return transfers.advance(); });
  if (length > kLongestMessage) fail(ErrorCode::system, "a peer's message is too long");
  std::string theirs(length, '\0');
  incoming.add(theirs.data(), length);
  co_await transfers.complete();
  co_return theirs;
}

}  // namespace roundel
