#include <nanobind/stl/string.h>

#include <array>

#include "module.h"
#include "operations.h"

namespace roundel::python {
namespace {

nb::dict stats_as_dict() {
  static constexpr std::array kCollectives{"allreduce",     "allgather", "broadcast", "alltoall",
                                           "reducescatter", "barrier",   "reduce",    "gather",
                                           "scatter",       "send",      "receive"};
  const Stats stats = session()->runtime()->stats();
  static_assert(kCollectives.size() == std::tuple_size_v<decltype(stats.by_collective)>);
  nb::dict by_collective;
  for (std::size_t index = 0; index < kCollectives.size(); ++index) {
    nb::dict counters;
    counters["operations"] = stats.by_collective[index].operations;
    counters["bytes"] = stats.by_collective[index].bytes;
    by_collective[kCollectives[index]] = counters;
  }
  nb::dict dict;
  dict["operations"] = stats.operations;
  dict["failures"] = stats.failures;
  dict["in_flight"] = stats.in_flight;
  dict["bytes"] = stats.bytes;
  dict["rounds"] = stats.rounds;
  dict["transfers"] = stats.transfers;
  dict["waiting_seconds"] = stats.waiting_seconds;
  dict["transfer_seconds"] = stats.transfer_seconds;
  dict["blocked_seconds"] = stats.blocked_seconds;
  dict["by_collective"] = by_collective;
  return dict;
}

}  // namespace

void define_diagnostics(nb::module_& module) {
  module.def("start_timeline", [](const std::string& path, bool mark_cycles) {
    without_gil([&](Runtime& r) { r.start_timeline(path, mark_cycles); });
  });
  module.def("stop_timeline", [] { without_gil([](Runtime& r) { r.stop_timeline(); }); });
  module.def("stats", stats_as_dict);
  module.def("job_id", [] { return session()->runtime()->job_id(); });
  module.def("count_step", [](nb::handle optimizer) {
    if (const auto& current = default_session()) current->runtime()->count_step(optimizer.ptr());
  });
  module.def("dump_recorder", [](const std::string& folder) {
    return without_gil([&](Runtime& r) { return r.dump_recorder(folder); });
  });
}

}  // namespace roundel::python
