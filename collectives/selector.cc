#include "collectives/selector.h"

namespace roundel {
namespace {

constexpr Tunable tunable_of(AllreduceChoice /*choice*/) { return Tunable::allreduce; }
constexpr Tunable tunable_of(CrossAllreduceChoice /*choice*/) { return Tunable::cross_allreduce; }
constexpr Tunable tunable_of(CrossBroadcastChoice /*choice*/) { return Tunable::cross_broadcast; }

template <class Choice>
constexpr TuningRule rule_for(Choice choice, TuningRule limits = {}) {
  limits.collective = tunable_of(choice);
  limits.algorithm = static_cast<std::uint8_t>(choice);
  return limits;
}

constexpr std::array kBuiltInRules{
    // One shot reads (ranks - 1) times the message from other cores, and two shots less than twice.
    // With two ranks that is the same, and one shot takes fewer steps.
    rule_for(AllreduceChoice::one_shot, {.ranks = {1, 2}}),
    rule_for(AllreduceChoice::one_shot, {.ranks = {3, 8}, .most_bytes = 8 << 10}),
    rule_for(AllreduceChoice::one_shot, {.most_bytes = 1 << 10}),
    rule_for(AllreduceChoice::two_shot),
    rule_for(CrossAllreduceChoice::doubling, {.hosts = {2, 2}, .most_bytes = 64 << 10}),
    rule_for(CrossAllreduceChoice::doubling, {.most_bytes = 32 << 10}),
    // Direct has fewer steps, but its connections and messages grow with the hosts.
    rule_for(CrossAllreduceChoice::direct, {.hosts = {2, 16}}),
    rule_for(CrossAllreduceChoice::halving),
    rule_for(CrossBroadcastChoice::tree, {.most_bytes = 256 << 10}),
    rule_for(CrossBroadcastChoice::chain),
};

}  // namespace

Selector::Selector(const Settings& settings) {
  const auto force = [&]<class Choice>(Choice choice) {
    if (choice != Choice::automatic) forced_.push_back(rule_for(choice));
  };
  force(settings.allreduce);
  force(settings.cross_allreduce);
  force(settings.cross_broadcast);
  if (!settings.tuning_file.empty()) tuned_ = read_tuning_file(settings.tuning_file);

  using Rules = std::span<const TuningRule>;
  for (const Rules rules : {Rules(forced_), Rules(tuned_), Rules(kBuiltInRules)}) {
    for (const TuningRule& rule : rules) {
      by_collective_[static_cast<std::size_t>(rule.collective)].push_back(rule);
    }
  }
}

std::string Selector::table() const {
  std::string table = tuning_header();
  if (!forced_.empty()) table += "# Forced by settings:\n" + format_rules(forced_);
  if (!tuned_.empty()) table += "# From ROUNDEL_TUNING_FILE:\n" + format_rules(tuned_);
  return table + "# Built in:\n" + format_rules(kBuiltInRules) +
         "# On GPUs: flat, unless ROUNDEL_GPU_ALLREDUCE says otherwise.\n";
}

// NCCL's own algorithms know the topology. No layout is known on which three stages beat them.
GpuAllreduceChoice select_gpu_allreduce(GpuAllreduceChoice wish, int hosts, int ranks_per_host) {
  const bool is_flat = wish == GpuAllreduceChoice::automatic || hosts == 1 || ranks_per_host == 0;
  return is_flat ? GpuAllreduceChoice::flat : wish;
}

}  // namespace roundel
