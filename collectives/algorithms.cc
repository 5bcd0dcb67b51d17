#include "collectives/algorithms.h"

namespace roundel {

Task<> run_on_host(Channel& channel, const Plan& plan, AllreduceChoice choice) {
  switch (plan.pattern) {
    case Pattern::reducescatter: return reducescatter(channel, plan);
    case Pattern::allgather: return allgather(channel, plan);
    case Pattern::alltoall: return alltoall(channel, plan);
    case Pattern::allreduce: break;
  }
  return choice == AllreduceChoice::one_shot ? allreduce_one_shot(channel, plan)
                                             : allreduce_two_shot(channel, plan);
}

std::string_view host_algorithm_name(const Plan& plan, AllreduceChoice choice) {
  if (plan.pattern != Pattern::allreduce) return "direct";
  return choice == AllreduceChoice::one_shot ? "one_shot" : "two_shot";
}

}  // namespace roundel
