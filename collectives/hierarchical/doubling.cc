#include "collectives/hierarchical/algorithms.h"
#include "collectives/hierarchical/rail.h"
#include "collectives/hierarchical/traffic.h"
#include "collectives/inspection.h"

namespace roundel::hierarchical {
namespace {

Task<> climb_tree(Communicator& comm, const Plan& plan, const HostArithmetic& arithmetic,
                  Rail& rail) {
  if (!rail.carries()) co_return;
  const HostMap& hosts = comm.hosts();
  const std::vector<TreeStep> meetings = tree_steps_of(hosts.host(), hosts.count());
  std::byte* total = comm.borrow(arithmetic.total_bytes(rail.slice_size()));
  std::byte* theirs = comm.borrow(arithmetic.total_bytes(rail.slice_size()));
  const auto stream_to = [&](int host) -> Stream& {
    return comm.stream(rail.peer_on(host), Flow::inputs);
  };
  Traffic traffic;
  for (std::int64_t chunk = 0; chunk < rail.chunks(); ++chunk) {
    co_await rail.supplied.passes(chunk);
    const auto [input, start, count] = rail.partial(chunk);
    const std::int64_t bytes = arithmetic.total_bytes(count);
    const std::byte* partial = view_of(*input, start, count, theirs);
    if (plan.findings != nullptr && arithmetic.has_nothing_to_reduce() &&
        arithmetic.contributes(hosts.host())) {
      inspect_input(plan, rail.place(chunk), partial, hosts.self());
    }
    arithmetic.to_total(partial, count, total);
    for (const TreeStep& meeting : meetings) {
      const bool gives = arithmetic.contributes(meeting.own);
      const bool gets = arithmetic.contributes(meeting.other);
      for (const int host : meeting.to) traffic.send(stream_to(host)).add(total, gives ? bytes : 0);
      traffic.receive(stream_to(meeting.from)).add(gives ? theirs : total, gets ? bytes : 0);
      co_await traffic.complete();
      if (!gives || !gets) continue;
      const bool is_lower = meeting.is_lower();
      arithmetic.combine(is_lower ? total : theirs, is_lower ? theirs : total, count, total);
    }
    arithmetic.to_result(total, count, theirs, nullptr);
    if (plan.findings != nullptr) inspect_result(plan, rail.place(chunk), theirs);
    rail.result(chunk).write(theirs);
    rail.delivered.count();
  }
}

}  // namespace

Task<> allreduce_doubling(Communicator& comm, const Plan& plan) {
  const HostArithmetic arithmetic(comm.hosts(), plan);
  Rail rail(comm, plan, arithmetic, 1, 1);
  co_await together(rail.serve_host(), climb_tree(comm, plan, arithmetic, rail));
}

}  // namespace roundel::hierarchical
