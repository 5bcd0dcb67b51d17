#pragma once

#include <future>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "base/clock.h"
#include "base/net/address.h"

namespace roundel {

/// Resolves host names without blocking. It repeats each lookup periodically, since a name may
/// appear late or move to another address.
class Resolver {
 public:
  /// Each host is a name or an IP address.
  explicit Resolver(std::span<const std::string> hosts);

  /// The addresses that no earlier call has returned.
  std::vector<IpAddress> take_new_addresses();
  /// Such as "node7: Name or service not known", for each name that has no address.
  std::vector<std::string> problems() const;

 private:
  struct Result {
    std::vector<IpAddress> addresses;
    std::string problem;
  };
  struct Name {
    std::future<Result> lookup;
    Clock::time_point due;
    std::string problem = "no answer from the resolver";
  };

  static Result look_up(const std::string& name);
  void add_address(const IpAddress& address);

  std::map<std::string, Name> names_;
  std::set<IpAddress> known_;
  std::vector<IpAddress> new_;
};

}  // namespace roundel
