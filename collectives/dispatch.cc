#include "collectives/dispatch.h"

#include <climits>

#include "collectives/adasum.h"
#include "collectives/algorithms.h"
#include "collectives/hosts/algorithms.h"
#include "collectives/hosts/arithmetic.h"

namespace roundel {
namespace {

/// An input that rides along is sent in vain if the round has anything else.
constexpr std::int64_t kMostPiggybackedAcrossHosts = 16 << 10;

template <class Where>
struct Algorithm {
  std::string_view name;
  Task<> (*run)(Where&, const Plan&);
};

Algorithm<Channel> flat_algorithm(const Group& group, const Plan& plan) {
  switch (plan.pattern) {
    case Pattern::reducescatter: return {"direct", reducescatter};
    case Pattern::allgather: return {"direct", allgather};
    case Pattern::alltoall: return {"direct", alltoall};
    case Pattern::allreduce: break;
  }
  const AllreduceChoice choice = group.selector().allreduce(plan.bytes(plan.longest), group.size());
  if (choice == AllreduceChoice::one_shot) return {"one_shot", allreduce_one_shot};
  return {"two_shot", allreduce_two_shot};
}

template <int kFanOut>
Task<> relay(Group& group, const Plan& plan) {
  return across_hosts::allgather(group, plan, kFanOut);
}

Algorithm<Group> hierarchical_algorithm(const Group& group, const Plan& plan) {
  const std::int64_t bytes = plan.bytes(plan.longest);
  const int hosts = group.hosts().count();
  if (plan.pattern == Pattern::reducescatter) return {"direct", across_hosts::reducescatter};
  if (plan.pattern == Pattern::alltoall) return {"direct", across_hosts::alltoall};
  if (plan.compression == Compression::int8) return {"int8", across_hosts::allreduce_quantized};
  if (plan.pattern == Pattern::allreduce) {
    const auto choice = group.selector().cross_allreduce(bytes, group.size(), hosts);
    if (choice == CrossAllreduceChoice::direct) return {"direct", across_hosts::allreduce_direct};
    if (choice == CrossAllreduceChoice::halving) {
      return {"halving", across_hosts::allreduce_halving};
    }
    return {"doubling", across_hosts::allreduce_doubling};
  }
  const auto is_source = [](const Sequence& part) { return part.size() > 0; };
  if (std::ranges::count_if(plan.receives, is_source) > 1) return {"direct", relay<INT_MAX>};
  const auto choice = group.selector().cross_broadcast(bytes, group.size(), hosts);
  if (choice == CrossBroadcastChoice::tree) return {"tree", relay<4>};
  return {"chain", relay<1>};
}

bool is_hierarchical(const Group& group, const Plan& plan) {
  return group.spans_hosts() &&
         (!plan.reduces() || HostArithmetic::suits(plan.wire(), plan.reduction.op));
}

Task<> run_hierarchical(Group& group, const Plan& plan) {
  if (plan.longest == 0) co_return;
  group.return_all();
  co_await hierarchical_algorithm(group, plan).run(group, plan);
  // Nobody would advance the sends once this rank is idle.
  co_await until([&] { return group.is_flushed(); });
}

}  // namespace

Task<> run_on_cpu(Group& group, const Plan& plan) {
  if (plan.reduction.op == ReduceOp::adasum) return allreduce_adasum(group, plan);
  if (is_hierarchical(group, plan)) return run_hierarchical(group, plan);
  return flat_algorithm(group, plan).run(group.flat(), plan);
}

std::string_view cpu_algorithm_name(const Group& group, const Plan& plan) {
  if (plan.reduction.op == ReduceOp::adasum) return "adasum";
  return is_hierarchical(group, plan) ? hierarchical_algorithm(group, plan).name
                                      : flat_algorithm(group, plan).name;
}

bool should_piggyback_allreduce(const Group& group, std::int64_t bytes, DType scalar, ReduceOp op) {
  if (op == ReduceOp::adasum) return false;
  const Selector& selector = group.selector();
  if (!group.spans_hosts()) {
    return bytes <= group.forum().capacity() / 2 &&
           selector.allreduce(bytes, group.size()) == AllreduceChoice::one_shot;
  }
  return bytes > 0 && bytes <= kMostPiggybackedAcrossHosts && scalar != DType::boolean &&
         HostArithmetic::suits(scalar, op) &&
         selector.cross_allreduce(bytes, group.size(), group.hosts().count()) ==
             CrossAllreduceChoice::doubling;
}

bool should_piggyback_move(const Group& group, std::int64_t bytes, bool is_for_all) {
  return !group.spans_hosts() && bytes <= Channel::kLeastCapacity / 2 &&
         (is_for_all || group.local().shares_outboxes());
}

}  // namespace roundel
