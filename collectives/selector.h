// Which algorithm serves which message. The answer is the same on every member, and never
// `automatic`.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/settings.h"
#include "collectives/tuning.h"

namespace roundel {

/// The first rule that fits decides: a forced choice, then the tuning file's, then the built-in.
class Selector {
 public:
  Selector() : Selector(Settings{}) {}
  /// Reads the tuning file, if there is one.
  explicit Selector(const Settings& settings);

  /// Among the ranks of one host.
  AllreduceChoice allreduce(std::int64_t bytes, int ranks) const {
    return AllreduceChoice{choose(Tunable::allreduce, bytes, ranks, 1)};
  }
  CrossAllreduceChoice cross_allreduce(std::int64_t bytes, int ranks, int hosts) const {
    using enum CrossAllreduceChoice;
    const auto barred = static_cast<std::uint8_t>(bytes > kLongestDoubling ? doubling : automatic);
    return CrossAllreduceChoice{choose(Tunable::cross_allreduce, bytes, ranks, hosts, barred)};
  }
  CrossBroadcastChoice cross_broadcast(std::int64_t bytes, int ranks, int hosts) const {
    return CrossBroadcastChoice{choose(Tunable::cross_broadcast, bytes, ranks, hosts)};
  }

  /// The tuning file's rules.
  std::span<const TuningRule> tuned() const { return tuned_; }
  /// All rules, as a tuning file.
  std::string table() const;

 private:
  /// Doubling holds the whole message, so no rule can give it a longer one.
  static constexpr std::int64_t kLongestDoubling = 4 << 20;

  std::uint8_t choose(Tunable collective, std::int64_t bytes, int ranks, int hosts,
                      std::uint8_t barred = 0) const {
    // The last rule fits everything.
    const TuningRule* rule = by_collective_[static_cast<std::size_t>(collective)].data();
    while (bytes > rule->most_bytes || !rule->ranks.holds(ranks) || !rule->hosts.holds(hosts) ||
           (barred != 0 && rule->algorithm == barred)) {
      ++rule;
    }
    return rule->algorithm;
  }

  std::vector<TuningRule> forced_;
  std::vector<TuningRule> tuned_;
  std::array<std::vector<TuningRule>, 3> by_collective_;
};

/// `ranks_per_host` is 0 if the hosts differ in it.
GpuAllreduceChoice select_gpu_allreduce(GpuAllreduceChoice wish, int hosts, int ranks_per_host);

}  // namespace roundel
