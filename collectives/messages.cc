#include "collectives/messages.h"

#include <numeric>

#include "collectives/communicator.h"

namespace roundel {

// A message that fills the outbox is continued in the next step.
Task<std::vector<std::string>> allgather_messages(ControlChannel& control_channel,
                                                  std::string message) {
  const auto capacity = static_cast<std::size_t>(control_channel.capacity());
  std::vector<std::string> messages(control_channel.size());
  bool more = true;
  for (std::size_t sent = 0; more;) {
    const std::size_t size =
        message.copy(reinterpret_cast<char*>(control_channel.outbox()), capacity, sent);
    sent += size;
    co_await control_channel.step(static_cast<std::int64_t>(size));
    more = false;
    for (int member = 0; member < control_channel.size(); ++member) {
      const std::span<const std::byte> part = control_channel.message(member);
      messages[member].append(reinterpret_cast<const char*>(part.data()), part.size());
      more = more || part.size() == capacity;
    }
  }
  co_return messages;
}

Task<std::string> merge_messages(Communicator& comm, std::string message, const Merge& merge) {
  const std::vector<std::string> here =
      co_await allgather_messages(comm.local(), std::move(message));
  std::string merged = std::accumulate(here.begin() + 1, here.end(), here[0], std::cref(merge));
  if (comm.spans_hosts()) merged = co_await comm.leaders().merge_all(std::move(merged), merge);
  co_return merged;
}

}  // namespace roundel
