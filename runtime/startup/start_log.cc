#include "runtime/startup/start_log.h"

#include <mutex>
#include <set>
#include <sstream>

#include "base/settings/remarks.h"
#include "collectives/kernels/kernels.h"
#include "control/topology/hardware.h"
#include "runtime/startup/start_report.h"
#include "transports/mpi/module.h"

namespace roundel {
namespace {

StartFacts start_facts(const Context& context, bool uses_mpi, const TcpNetwork* network) {
  const Transport& transport = context.transport;
  StartFacts facts{
      .versions = {"hwloc " + hwloc_version(), fmt::format("kernels for {}", kernel_target())},
      .met_through_mpi = uses_mpi,
      .peers = transport.topology().peers,
      .within_hosts = std::string(transport.within_hosts()),
      .between_hosts = std::string(transport.between_hosts()),
      .negotiation_between_hosts = std::string(transport.negotiation_between_hosts()),
      .changed_settings = context.settings.changed,
      .shared_settings = context.settings.shared};
  if (const Interconnect* interconnect = transport.interconnect()) {
    facts.measured_speeds = interconnect->measured_speeds();
    facts.verdicts = network->verdicts();
    for (std::size_t rank = 0; rank < facts.verdicts.size(); ++rank) {
      std::ranges::copy(interconnect->device_notes()[rank],
                        std::back_inserter(facts.verdicts[rank]));
    }
  }
  if (uses_mpi) facts.versions.push_back(load_mpi_module().library_version());
  return facts;
}

/// The environment is the process's, so a runtime that starts later has nothing new to say of it.
void remark_once(const Log& log) {
  static std::mutex mutex;
  static std::set<std::string> said;
  const std::scoped_lock lock(mutex);
  for (const Remark& remark : remarks_on_environment()) {
    if (log.shows(remark.level) && said.insert(remark.text).second) {
      log(remark.level, "{}", remark.text);
    }
  }
}

}  // namespace

void report_start(const Context& context, bool uses_mpi, const TcpNetwork* network) {
  const Log& log = context.log;
  const Topology& topology = context.transport.topology();
  if (topology.rank != 0) return;
  remark_once(log);
  for (const std::string& line : binding_warnings(topology.peers)) {
    log(LogLevel::warning, "{}", line);
  }
  if (!log.shows(LogLevel::info)) return;

  // Line by line, since a pipe that ranks share keeps only a short write in one piece.
  const Detail detail = log.shows(LogLevel::debug) ? Detail::everything : Detail::screenful;
  for (const std::string& line : start_report(start_facts(context, uses_mpi, network), detail)) {
    log(LogLevel::info, "{}", line);
  }
  log(LogLevel::debug, "the selector's table, in which the first rule that fits decides:");
  std::istringstream table(context.selector.table());
  for (std::string line; std::getline(table, line);) log(LogLevel::debug, "  {}", line);
}

}  // namespace roundel
