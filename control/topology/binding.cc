#include "control/topology/binding.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <mutex>
#include <numeric>

#include "base/errors.h"

namespace roundel {
namespace {

/// Process-wide, since affinity belongs to the process and outlives a runtime.
struct LastBinding {
  std::mutex mutex;
  CpuSet before;
  CpuSet after;
};

LastBinding& last_binding() {
  static LastBinding binding;
  return binding;
}

/// One list of cores for each rank.
using Division = std::vector<Cores>;

/// Splits `items` into `runs` parts whose lengths differ by at most one, and returns part `index`.
template <class T>
std::span<const T> even_run(const std::vector<T>& items, std::size_t runs, std::size_t index) {
  const std::size_t first = items.size() * index / runs;
  return std::span(items).subspan(first, (items.size() * (index + 1) / runs) - first);
}

/// Keeps each rank on one NUMA node. Each rank in turn goes to the node where it gets the most
/// cores.
Division divide_within_nodes(const std::vector<Cores>& nodes, std::size_t ranks) {
  std::vector<std::size_t> ranks_on_node(nodes.size());
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    std::size_t best = 0;
    for (std::size_t node = 1; node < nodes.size(); ++node) {
      if (nodes[node].size() * (ranks_on_node[best] + 1) >
          nodes[best].size() * (ranks_on_node[node] + 1)) {
        best = node;
      }
    }
    ++ranks_on_node[best];
  }
  Division division;
  for (std::size_t node = 0; node < nodes.size(); ++node) {
    for (std::size_t index = 0; index < ranks_on_node[node]; ++index) {
      const std::span<const CpuSet> run = even_run(nodes[node], ranks_on_node[node], index);
      division.emplace_back(run.begin(), run.end());
    }
  }
  return division;
}

Division divide_whole_nodes(const std::vector<Cores>& nodes, std::size_t ranks) {
  Division division(ranks);
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    for (const Cores& node : even_run(nodes, ranks, rank)) {
      division[rank].insert(division[rank].end(), node.begin(), node.end());
    }
  }
  return division;
}

/// A job runs at the pace of its slowest rank. So ranks span NUMA nodes only if that raises the
/// smallest number of cores per rank.
CpuSet share_of_cores(const std::vector<Cores>& nodes, std::size_t ranks, std::size_t index) {
  const auto fewest_cores = [](const Division& division) {
    return std::ranges::min(division, {}, &Cores::size).size();
  };
  const Division division = std::ranges::max(
      {divide_within_nodes(nodes, ranks), divide_whole_nodes(nodes, ranks)}, {}, fewest_cores);
  return std::reduce(division[index].begin(), division[index].end(), CpuSet(), std::bit_or());
}

std::size_t core_count(const std::vector<Cores>& nodes) {
  return std::transform_reduce(nodes.begin(), nodes.end(), 0UL, std::plus(),
                               std::mem_fn(&Cores::size));
}

/// Treats each hardware thread as a core.
std::vector<Cores> split_into_threads(std::vector<Cores> nodes) {
  for (Cores& node : nodes) {
    for (const CpuSet& core : std::exchange(node, {})) {
      for (std::size_t cpu = 0; cpu < core.size(); ++cpu) {
        if (core[cpu]) node.emplace_back().set(cpu);
      }
    }
  }
  return nodes;
}

}  // namespace

CpuClaim own_cpu_claim() {
  struct stat pid_namespace{};
  stat("/proc/self/ns/pid", &pid_namespace);
  LastBinding& last = last_binding();
  const std::scoped_lock lock(last.mutex);
  const CpuSet now = allowed_cpus();
  return {now == last.after ? last.before : now,
          fmt::format("{}/{}", pid_namespace.st_ino, getpid())};
}

CpuShare cpu_share(const Hardware& hardware, std::span<const CpuClaim> claims, int own) {
  const CpuSet& cpus = claims[own].cpus;
  if (std::ranges::count(claims, claims[own].process, &CpuClaim::process) > 1) {
    return {cpus, "ranks that are threads of one process are not bound"};
  }
  // Ranks that were given the same CPUs, such as one socket, divide those.
  const std::size_t ranks = std::ranges::count(claims, cpus, &CpuClaim::cpus);
  const std::size_t index = std::ranges::count(claims.first(own), cpus, &CpuClaim::cpus);
  const auto overlaps = [&](const CpuClaim& other) {
    return other.cpus != cpus && (other.cpus & cpus).any();
  };
  if (std::ranges::any_of(claims, overlaps)) {
    return {cpus, "ranks were already bound to CPUs that overlap in part, and keep them"};
  }
  if (ranks == 1 && claims.size() > 1) {
    return {cpus, "ranks were already bound to CPUs of their own, and keep them"};
  }

  const std::vector<Cores> cores = hardware.cores_by_node(cpus);
  if (ranks <= core_count(cores)) return {share_of_cores(cores, ranks, index)};
  const std::string shortage =
      fmt::format("{} ranks outnumber the cores that they may use ({})", ranks, core_count(cores));
  const std::vector<Cores> threads = split_into_threads(cores);
  if (ranks > core_count(threads)) return {cpus, shortage + ", so they are not bound"};
  return {share_of_cores(threads, ranks, index), shortage + ", so they divide hardware threads"};
}

std::string bind_to_share(std::span<const CpuClaim> claims, int own) {
  const std::optional<Hardware> hardware = Hardware::load(Hardware::Devices::without);
  if (!hardware) return "hwloc cannot make out the machine, so ranks are not bound";
  const CpuShare share = cpu_share(*hardware, claims, own);
  LastBinding& last = last_binding();
  const std::scoped_lock lock(last.mutex);
  if (!share.caveat.empty() && share.cpus == allowed_cpus()) return share.caveat;
  if (!hardware->bind_process(share.cpus)) {
    return "the system refuses to bind ranks: " + std::generic_category().message(errno);
  }
  last.before = claims[own].cpus;
  last.after = share.cpus;
  return share.caveat;
}

}  // namespace roundel
