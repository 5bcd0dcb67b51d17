// The `doubling` allreduce between hosts: recursive doubling on one rail. At each step of the tree,
// a leader exchanges its whole total with the other half, and both add the two.
#include "collectives/hierarchical/algorithms.h"
#include "collectives/hierarchical/rail.h"
#include "collectives/hierarchical/transfer_group.h"
#include "collectives/nan_report.h"

namespace roundel::hierarchical {
namespace {

Task<> reduce_up_tree(Communicator& comm, const Plan& plan, const HostArithmetic& arithmetic,
                      Rail& rail) {
  if (!rail.is_active()) co_return;
  const HostMap& hosts = comm.hosts();
  const std::vector<TreeStep> steps = tree_steps_of(hosts.host(), hosts.count());
  std::byte* total = comm.borrow_scratch(arithmetic.total_bytes(rail.slice_size()));
  std::byte* theirs = comm.borrow_scratch(arithmetic.total_bytes(rail.slice_size()));
  const auto stream_to = [&](int host) -> Stream& {
    return comm.stream(rail.peer_on(host), Flow::inputs);
  };
  TransferGroup transfers;
  for (std::int64_t chunk = 0; chunk < rail.chunks(); ++chunk) {
    co_await rail.partials_ready.wait_for(chunk);
    const auto [input, start, count] = rail.partial(chunk);
    const std::int64_t bytes = arithmetic.total_bytes(count);
    const std::byte* partial = view_of(*input, start, count, theirs);
    if (plan.nan_report != nullptr && arithmetic.has_nothing_to_reduce() &&
        arithmetic.contributes(hosts.host())) {
      inspect_input(plan, rail.positions(chunk), partial, hosts.self());
    }
    arithmetic.to_total(partial, count, total);
    for (const TreeStep& step : steps) {
      const bool sends = arithmetic.contributes(step.own);
      const bool receives = arithmetic.contributes(step.other);
      for (const int host : step.to) transfers.send(stream_to(host)).add(total, sends ? bytes : 0);
      transfers.receive(stream_to(step.from)).add(sends ? theirs : total, receives ? bytes : 0);
      co_await transfers.complete();
      if (!sends || !receives) continue;
      const bool is_lower = step.is_lower();
      arithmetic.combine(is_lower ? total : theirs, is_lower ? theirs : total, count, total);
    }
    arithmetic.to_result(total, count, theirs, nullptr);
    if (plan.nan_report != nullptr) inspect_result(plan, rail.positions(chunk), theirs);
    rail.result(chunk).write(theirs);
    rail.results_ready.increment();
  }
}

}  // namespace

Task<> allreduce_doubling(Communicator& comm, const Plan& plan) {
  const HostArithmetic arithmetic(comm.hosts(), plan);
  Rail rail(comm, plan, arithmetic, 1, 1);
  co_await together(rail.run_local_stages(), reduce_up_tree(comm, plan, arithmetic, rail));
}

}  // namespace roundel::hierarchical
