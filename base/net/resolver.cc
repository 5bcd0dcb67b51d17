#include "base/net/resolver.h"

#include <netdb.h>

#include <thread>

#include "base/process.h"

namespace roundel {

Resolver::Resolver(std::span<const std::string> hosts) {
  for (const std::string& host : hosts) {
    if (const std::optional<IpAddress> address = IpAddress::parse(host)) {
      add_address(*address);
    } else {
      names_[host];
    }
  }
}

std::vector<IpAddress> Resolver::take_new_addresses() {
  constexpr Seconds kLookupInterval{0.5};
  for (auto& [text, name] : names_) {
    if (!name.lookup.valid() && Clock::now() >= name.due) {
      // A lookup can block for a minute and cannot be interrupted, so its thread is detached.
      std::packaged_task<Result()> task([host = text] { return look_up(host); });
      name.lookup = task.get_future();
      std::thread(std::move(task)).detach();
    }
    if (!name.lookup.valid() || name.lookup.wait_for(Seconds(0)) != std::future_status::ready) {
      continue;
    }
    const Result result = name.lookup.get();
    for (const IpAddress& address : result.addresses) add_address(address);
    name.problem = result.problem;
    name.due = after(kLookupInterval);
  }
  return std::exchange(new_, {});
}

std::vector<std::string> Resolver::problems() const {
  std::vector<std::string> lines;
  for (const auto& [text, name] : names_) {
    if (!name.problem.empty()) lines.push_back(text + ": " + name.problem);
  }
  return lines;
}

Resolver::Result Resolver::look_up(const std::string& name) {
  become_helper_thread("roundel-lookup");
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(name.c_str(), nullptr, &hints, &found); error != 0) {
    return {{}, gai_strerror(error)};
  }
  Result result;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    if (const auto address = IpAddress::from(entry->ai_addr)) result.addresses.push_back(*address);
  }
  freeaddrinfo(found);
  return result;
}

void Resolver::add_address(const IpAddress& address) {
  if (known_.insert(address).second) new_.push_back(address);
}

}  // namespace roundel
