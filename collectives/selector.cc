#include "collectives/selector.h"

#include <fmt/core.h>

#include <array>
#include <limits>

#include "collectives/algorithms.h"

namespace roundel {
namespace {

constexpr std::int64_t kAny = std::numeric_limits<std::int64_t>::max();

struct OneShotRule {
  std::int64_t most_ranks;
  std::int64_t most_bytes;
};

/// One shot reads (ranks - 1) times the message from other cores, and two shots less than twice.
/// With two ranks that is the same, and one shot takes fewer steps.
constexpr std::array<OneShotRule, 3> kOneShot{{
    {2, kAny},
    {8, 8 << 10},
    {kAny, 1 << 10},
}};

bool takes_one_shot(const Plan& plan, AllreduceChoice wish, int ranks) {
  return select_allreduce(wish, plan.bytes(plan.longest), ranks) == AllreduceChoice::one_shot;
}

}  // namespace

AllreduceChoice select_allreduce(AllreduceChoice wish, std::int64_t bytes, int ranks) {
  if (wish != AllreduceChoice::automatic) return wish;
  const auto* rule = kOneShot.begin();
  while (ranks > rule->most_ranks) ++rule;
  return bytes <= rule->most_bytes ? AllreduceChoice::one_shot : AllreduceChoice::two_shot;
}

// NCCL's own algorithms know the topology. No layout is known on which three stages beat them.
GpuAllreduceChoice select_gpu_allreduce(GpuAllreduceChoice wish, int hosts, int ranks_per_host) {
  const bool is_flat = wish == GpuAllreduceChoice::automatic || hosts == 1 || ranks_per_host == 0;
  return is_flat ? GpuAllreduceChoice::flat : wish;
}

Task<> run_on_host(Channel& channel, const Plan& plan, AllreduceChoice choice) {
  switch (plan.pattern) {
    case Pattern::reducescatter: return reducescatter(channel, plan);
    case Pattern::allgather: return allgather(channel, plan);
    case Pattern::alltoall: return alltoall(channel, plan);
    case Pattern::allreduce: break;
  }
  return takes_one_shot(plan, choice, channel.size()) ? allreduce_one_shot(channel, plan)
                                                      : allreduce_two_shot(channel, plan);
}

std::string_view host_algorithm_name(const Plan& plan, AllreduceChoice wish, int ranks) {
  if (plan.pattern != Pattern::allreduce) return "direct";
  return takes_one_shot(plan, wish, ranks) ? "one_shot" : "two_shot";
}

std::string selector_table() {
  std::string table = "allreduce algorithms, the first rule that fits:";
  const auto limit = [](std::int64_t most) {
    return most == kAny ? "any number of" : fmt::format("up to {}", most);
  };
  for (const OneShotRule& rule : kOneShot) {
    table += fmt::format("\n  cpu  {} ranks, {} bytes: one_shot", limit(rule.most_ranks),
                         limit(rule.most_bytes));
  }
  return table +
         "\n  cpu  the rest: two_shot\n  gpu  flat, unless ROUNDEL_GPU_ALLREDUCE says otherwise";
}

}  // namespace roundel
