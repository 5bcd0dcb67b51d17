#include "collectives/messages.h"

#include <numeric>

#include "collectives/group.h"

namespace roundel {

// A full outbox means that more follows.
Task<std::vector<std::string>> allgather_messages(Forum& forum, std::string message) {
  const auto capacity = static_cast<std::size_t>(forum.capacity());
  std::vector<std::string> messages(forum.size());
  bool more = true;
  for (std::size_t sent = 0; more;) {
    const std::size_t size = message.copy(reinterpret_cast<char*>(forum.outbox()), capacity, sent);
    sent += size;
    co_await forum.step(static_cast<std::int64_t>(size));
    more = false;
    for (int member = 0; member < forum.size(); ++member) {
      const std::span<const std::byte> part = forum.message(member);
      messages[member].append(reinterpret_cast<const char*>(part.data()), part.size());
      more = more || part.size() == capacity;
    }
  }
  co_return messages;
}

Task<std::string> merge_messages(Group& group, std::string message, const Merge& merge) {
  const std::vector<std::string> here =
      co_await allgather_messages(group.local(), std::move(message));
  std::string merged = std::accumulate(here.begin() + 1, here.end(), here[0], std::cref(merge));
  if (group.spans_hosts()) merged = co_await group.leaders().merge_all(std::move(merged), merge);
  co_return merged;
}

}  // namespace roundel
