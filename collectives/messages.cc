#include "collectives/messages.h"

#include <algorithm>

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

}  // namespace roundel
