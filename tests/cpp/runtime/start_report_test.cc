#include "runtime/startup/start_report.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "support/catch.h"

namespace roundel::test {
namespace {

/// Each rank has one CPU, and each host an Ethernet port and Docker's bridge.
StartFacts cluster_facts(int hosts, int ranks_per_host) {
  StartFacts facts{.versions = {"hwloc 2", "Some MPI 5"},
                   .uses_mpi = true,
                   .within_hosts = "shm",
                   .between_hosts = "tcp",
                   .negotiation_between_hosts = "mpi",
                   .changed_settings = {{"ROUNDEL_BIND", "cores"}},
                   .shared_settings = {{"ROUNDEL_BIND", "cores"}, {"ROUNDEL_TRANSPORT", "auto"}}};
  for (int rank = 0; rank < hosts * ranks_per_host; ++rank) {
    const int host = rank / ranks_per_host;
    facts.peers.push_back({.hostname = fmt::format("node{}", host),
                           .pid = 100 + rank,
                           .host = host * ranks_per_host,
                           .cpus = CpuSet().set(rank % ranks_per_host)});
    facts.interface_lines.push_back({"docker0 172.17.0.1: rejected, every host has this address",
                                     fmt::format("eth0 10.0.0.{}: chosen", host)});
  }
  return facts;
}

bool has_report_line(const std::vector<std::string>& lines, const std::string& line) {
  return std::ranges::count(lines, line) == 1;
}

TEST_CASE("A small job's report has every rank, interface, link and setting", "[report]") {
  const auto lines = start_report(cluster_facts(2, 2), Detail::screenful);
  CHECK(fmt::format("{}\n", fmt::join(lines, "\n")) == "Roundel " ROUNDEL_VERSION
                                                       R"(: 4 ranks on 2 hosts, started with MPI
versions: hwloc 2; Some MPI 5
  rank      pid  host   CPUs
     0      100  node0  0
     1      101  node0  1
     2      102  node1  0
     3      103  node1  1
interfaces and RDMA ports of rank 0 on node0, like those of 1 more rank on node0:
  eth0 10.0.0.0: chosen
  docker0 172.17.0.1: rejected, every host has this address
interfaces and RDMA ports of rank 2 on node1, like those of 1 more rank on node1:
  eth0 10.0.0.1: chosen
  docker0 172.17.0.1: rejected, every host has this address
transport: shm within a host, tcp for data between hosts, mpi for negotiation between hosts
settings: ROUNDEL_BIND=cores
defaults: ROUNDEL_TRANSPORT=auto
)");
}

TEST_CASE("A thousand ranks fit on a screen, and the odd host stands out", "[report]") {
  StartFacts facts = cluster_facts(125, 8);
  facts.peers[8 * 77].cpus.set(20);
  for (int rank = 8 * 99; rank < 8 * 100; ++rank)
    facts.interface_lines[rank][1] = "eth0: rejected, down";
  for (int host = 1; host < 125; ++host) {
    facts.interface_lines[0].push_back(
        fmt::format("docker0 ::2: rejected from node{}, no answer", host));
  }
  const auto lines = start_report(facts, Detail::screenful);
  INFO(fmt::to_string(fmt::join(lines, "\n")));
  CHECK(lines.size() <= 30);
  CHECK(has_report_line(lines, "  node0, node1, node2 and 121 more hosts: 8 ranks on CPUs 0-7"));
  CHECK(has_report_line(lines, "  node77: 8 ranks on CPUs 0-7,20"));
  CHECK(has_report_line(lines, "  docker0 ::2: rejected from node1, no answer (and 123 like it)"));
  CHECK(has_report_line(lines, "  eth0: rejected, down"));
  CHECK(has_report_line(start_report(facts, Detail::everything), "   999     1099  node124  7"));
}

TEST_CASE("The report stays a screenful when no two hosts are alike", "[report]") {
  StartFacts facts = cluster_facts(100, 1);
  for (int rank = 0; rank < 100; ++rank) {
    facts.peers[rank].cpus.set(rank + 2);
    for (int i = 0; i < 40; ++i) {
      facts.interface_lines[rank].push_back(
          fmt::format("veth{}x{}: rejected, {:300}.", rank, i, ""));
    }
  }
  const auto lines = start_report(facts, Detail::screenful);
  CHECK(lines.size() <= 45);
  CHECK(std::ranges::max(lines, {}, &std::string::size).size() <= 204);
}

TEST_CASE("Each reason why binding was incomplete gives one warning", "[report]") {
  std::vector<Peer> peers = cluster_facts(3, 2).peers;
  CHECK(binding_warnings(peers).empty());
  for (const int rank : {0, 1, 4, 5}) peers[rank].binding_caveat = "too few cores";
  CHECK(binding_warnings(peers) ==
        std::vector<std::string>{"ROUNDEL_BIND on node0, node2: too few cores"});
}

}  // namespace
}  // namespace roundel::test
