// Collectives over one channel, as among the ranks of a host. Each cuts its sequences into windows
// that fit an outbox, and takes one step of the channel per window. Reductions always run in rank
// order, so all give the same bits.
#pragma once

#include "base/task.h"
#include "collectives/plan.h"
#include "transports/channel.h"

namespace roundel {

/// Every member publishes a window and reduces all of them: the fewest steps.
Task<> allreduce_one_shot(Channel& channel, const Plan& plan);
/// Every member reduces only its own share and publishes the result: the least traffic.
Task<> allreduce_two_shot(Channel& channel, const Plan& plan);
Task<> reducescatter(Channel& channel, const Plan& plan);
Task<> allgather(Channel& channel, const Plan& plan);
Task<> alltoall(Channel& channel, const Plan& plan);

/// These complete a plan with no step of their own. The last one has brought what each of the other
/// members has for this one, which begins at `parts`.
void reduce_from_parts(Channel& channel, const Plan& plan, Sources parts);
void move_from_parts(Channel& channel, const Plan& plan, Sources parts);
inline void finish_from_parts(Channel& channel, const Plan& plan, Sources parts) {
  (plan.reduces() ? reduce_from_parts : move_from_parts)(channel, plan, parts);
}

}  // namespace roundel
