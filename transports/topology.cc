#include "transports/topology.h"

#include <sched.h>
#include <sys/stat.h>
#include <sys/utsname.h>

#include <fstream>
#include <map>
#include <numeric>

#include "base/errors.h"
#include "base/process.h"
#include "base/wire.h"

namespace roundel {
namespace {

/// Local sockets, over which memory is shared, reach exactly one network namespace of one kernel.
/// Host names prove nothing: containers may share a name or differ in it either way.
std::string machine_identity() {
  std::string boot_id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
  struct stat network{};
  stat("/proc/self/ns/net", &network);
  return fmt::format("{}/{}", boot_id, network.st_ino);
}

std::string introduction(const Settings& settings) {
  utsname system{};
  uname(&system);
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  Writer writer;
  writer.put_text(random_token()).put_text(random_token());
  writer.put_text(system.nodename).put(getpid()).put(cores);
  writer.put_text(machine_identity()).put_text(settings.host_id);
  return writer.bytes();
}

}  // namespace

Topology::Topology(Bootstrap& bootstrap, const Settings& settings) : rank(bootstrap.rank()) {
  const std::vector<std::string> messages = bootstrap.allgather(introduction(settings));
  std::vector<Reader> readers(messages.begin(), messages.end());

  std::map<std::string, int> machines;
  std::map<std::string, int> hosts;
  std::map<int, int> host_sizes;
  std::map<int, cpu_set_t> machine_cores;
  for (Reader& reader : readers) {
    // The last rank's tokens become the job's.
    job_id = reader.get_text();
    secret = reader.get_text();
    Peer peer{.hostname = std::string(reader.get_text()), .pid = reader.get<pid_t>()};
    const auto cores = reader.get<cpu_set_t>();
    const std::string machine(reader.get_text());
    peer.machine = machines.try_emplace(machine, size()).first->second;
    peer.host =
        hosts.try_emplace(machine + "/" + std::string(reader.get_text()), size()).first->second;
    peer.local_rank = host_sizes[peer.host]++;
    cpu_set_t& pooled = machine_cores[peer.machine];
    CPU_OR(&pooled, &pooled, &cores);
    peers.push_back(std::move(peer));
  }
  crowded = std::ssize(sharing(&Peer::machine)) > CPU_COUNT(&machine_cores[self().machine]);
}

std::vector<int> Topology::everyone() const {
  std::vector<int> ranks(peers.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

std::vector<int> Topology::sharing(int Peer::* property) const {
  std::vector<int> ranks = everyone();
  std::erase_if(ranks, [&](int peer) { return peers[peer].*property != self().*property; });
  return ranks;
}

std::vector<std::vector<int>> Topology::by_host(std::span<const int> members) const {
  std::map<int, std::size_t> positions;
  std::vector<std::vector<int>> groups;
  for (const int member : members) {
    const auto [position, is_new] = positions.try_emplace(peers[member].host, groups.size());
    if (is_new) groups.emplace_back();
    groups[position->second].push_back(member);
  }
  return groups;
}

std::string Topology::describe(int peer) const {
  return fmt::format("rank {} ({}, pid {})", peer, peers[peer].hostname, peers[peer].pid);
}

}  // namespace roundel
