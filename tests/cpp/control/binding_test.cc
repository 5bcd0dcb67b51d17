#include "control/topology/binding.h"

#include <fmt/core.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <array>
#include <cstdlib>
#include <future>
#include <random>
#include <set>

#include "control/topology/nics.h"
#include "support/catch.h"
#include "support/job.h"
#include "transports/local_buffer.h"

namespace roundel::test {
namespace {

using CpuLists = std::vector<std::string>;

/// Numbered as Linux numbers a server: core k has the hardware threads k and k + 16.
constexpr const char* kServer = "pack:2 [numa] core:8 pu:2(indexes=2*16:1*2)";
constexpr const char* kFourNodes = "pack:2 group:2 [numa] core:4 pu:1";

Hardware synthetic(const std::string& description) {
  setenv("HWLOC_SYNTHETIC", description.c_str(), 1);
  const std::optional<Hardware> hardware = Hardware::load(Hardware::Devices::without);
  unsetenv("HWLOC_SYNTHETIC");
  return hardware.value();
}

CpuSet cpus_from(int first, int last) { return ~CpuSet() >> (4095 - last) >> first << first; }

std::vector<CpuShare> divide(const Hardware& hardware, const std::vector<CpuSet>& allowed) {
  std::vector<CpuClaim> claims(allowed.size());
  for (std::size_t i = 0; i < claims.size(); ++i) claims[i] = {allowed[i], std::to_string(i)};
  std::vector<CpuShare> shares(claims.size());
  for (int i = 0; i < std::ssize(claims); ++i) shares[i] = cpu_share(hardware, claims, i);
  return shares;
}

/// Also checks that every rank's caveat contains `caveat`, or is empty if that is.
CpuLists shares_on(const char* machine, const std::vector<CpuSet>& allowed,
                   std::string_view caveat = "") {
  CpuLists lists;
  for (const CpuShare& share : divide(synthetic(machine), allowed)) {
    INFO(share.caveat);
    CHECK((caveat.empty() ? share.caveat.empty() : share.caveat.find(caveat) != std::string::npos));
    lists.push_back(format_cpus(share.cpus));
  }
  return lists;
}

/// Runs `body` on a thread that is confined to one CPU.
template <class Body>
auto on_cpu(int cpu, Body body) {
  return std::async(std::launch::async,
                    [&] {
                      cpu_set_t only{};
                      CPU_SET(cpu, &only);
                      EXPECT(sched_setaffinity(0, sizeof only, &only) == 0);
                      return body();
                    })
      .get();
}

bool may_use_first_two_cpus() {
  const bool may = allowed_cpus()[0] && allowed_cpus()[1];
  if (!may) WARN("skipped: this process may not run on CPUs 0 and 1");
  return may;
}

TEST_CASE("Ranks get whole cores in a row, on one NUMA node each", "[binding]") {
  const CpuSet all = cpus_from(0, 31);
  CHECK(shares_on(kServer, {all}) == CpuLists{"0-31"});
  CHECK(shares_on(kServer, {all, all}) == CpuLists{"0-7,16-23", "8-15,24-31"});
  CHECK(shares_on(kServer, {all, all, all}) == CpuLists{"0-3,16-19", "4-7,20-23", "8-15,24-31"});
  CHECK(shares_on(kServer, std::vector(6, all)) ==
        CpuLists{"0-1,16-17", "2-4,18-20", "5-7,21-23", "8-9,24-25", "10-12,26-28", "13-15,29-31"});
}

TEST_CASE("Ranks span NUMA nodes only if that raises the smallest share", "[binding]") {
  const CpuSet all = cpus_from(0, 15);
  CHECK(shares_on(kFourNodes, {all, all}) == CpuLists{"0-7", "8-15"});
  CHECK(shares_on(kFourNodes, {all, all, all}) == CpuLists{"0-3", "4-7", "8-11"});
}

TEST_CASE("Ranks stay inside the allowed CPUs", "[binding]") {
  const CpuSet lopsided = cpus_from(0, 8);
  CHECK(shares_on(kServer, {lopsided, lopsided}) == CpuLists{"0-3", "4-7"});
  const CpuSet ragged = cpus_from(6, 9) | cpus_from(23, 24);
  CHECK(shares_on(kServer, std::vector(4, ragged)) == CpuLists{"6", "7,23", "8,24", "9"});
}

TEST_CASE("Ranks that outnumber the cores divide hardware threads, or stay unbound", "[binding]") {
  const CpuSet two_cores = cpus_from(0, 1) | cpus_from(16, 17);
  CHECK(shares_on(kServer, std::vector(4, two_cores), "divide hardware threads") ==
        CpuLists{"0", "16", "1", "17"});
  CHECK(shares_on(kServer, std::vector(5, two_cores), "5 ranks outnumber") ==
        CpuLists(5, "0-1,16-17"));
}

TEST_CASE("Ranks that were already bound keep their CPUs, or divide those that they share",
          "[binding]") {
  const CpuSet left = cpus_from(0, 7);
  const CpuSet right = cpus_from(8, 15);
  CHECK(shares_on(kFourNodes, {left, right, left, right}) ==
        CpuLists{"0-3", "8-11", "4-7", "12-15"});
  CHECK(shares_on(kFourNodes, {right, left}, "of their own") == CpuLists{"8-15", "0-7"});
  CHECK(shares_on(kFourNodes, {left, cpus_from(4, 11)}, "overlap") == CpuLists{"0-7", "4-11"});
}

TEST_CASE("On any machine, shares are disjoint, whole, allowed and on one node", "[binding]") {
  std::mt19937 random(2);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  for (int round = 0; round < 12; ++round) {
    const std::size_t nodes = 1 + (random() % 4);
    const std::size_t node_cores = 1 + (random() % 6);
    // Here core k has the threads 2k and 2k + 1.
    const Hardware hardware = synthetic(fmt::format("numa:{} core:{} pu:2", nodes, node_cores));
    CpuSet allowed;
    std::size_t cores = 0;
    for (std::size_t core = 0; core < nodes * node_cores; ++core) {
      if (core % node_cores != 0 && random() % 3 == 0) continue;
      allowed.set(2 * core).set((2 * core) + 1);
      ++cores;
    }
    const std::size_t ranks = nodes + (random() % (cores - nodes + 1));
    CpuSet taken;
    for (const auto& [cpus, caveat] : divide(hardware, std::vector(ranks, allowed))) {
      std::set<std::size_t> own_nodes;
      for (std::size_t core = 0; core < nodes * node_cores; ++core) {
        CHECK(cpus[2 * core] == cpus[(2 * core) + 1]);
        if (cpus[2 * core]) own_nodes.insert(core / node_cores);
      }
      CHECK(own_nodes.size() == 1);
      CHECK((cpus & (taken | ~allowed)).none());
      CHECK(caveat.empty());
      taken |= cpus;
    }
  }
}

TEST_CASE("Ranks that are threads are not bound", "[binding]") {
  const CpuSet before = allowed_cpus();
  run_job({.ranks = 2, .settings = {{"ROUNDEL_BIND", "cores"}, {"ROUNDEL_LOG_LEVEL", "error"}}},
          [&](Runtime& /*runtime*/) { EXPECT(allowed_cpus() == before); });
  CHECK(allowed_cpus() == before);
}

TEST_CASE("The NICs in a rank's own socket are the nearest", "[binding]") {
  if (!may_use_first_two_cpus()) return;
  using Distances = std::vector<std::pair<std::string, int>>;
  setenv("HWLOC_XMLFILE", ROUNDEL_TEST_DATA "/two_sockets.xml", 1);
  CHECK(on_cpu(0, nic_distances) ==
        Distances{{"eth0", 1}, {"mlx5_0", 1}, {"eth1", 2}, {"mlx5_1", 2}});
  CHECK(on_cpu(1, nic_distances) ==
        Distances{{"eth1", 1}, {"mlx5_1", 1}, {"eth0", 2}, {"mlx5_0", 2}});
  CHECK(nic_distances() == Distances{{"eth0", 0}, {"mlx5_0", 0}, {"eth1", 0}, {"mlx5_1", 0}});
  unsetenv("HWLOC_XMLFILE");
}

TEST_CASE("A local buffer is aligned, and takes pages only as they are touched", "[binding]") {
  const long page = sysconf(_SC_PAGESIZE);
  const LocalBuffer buffer(2 * page);
  CHECK(reinterpret_cast<std::uintptr_t>(buffer.data()) % page == 0);
  std::array<unsigned char, 2> resident{};
  REQUIRE(mincore(buffer.data(), buffer.size(), resident.data()) == 0);
  CHECK(resident == std::array<unsigned char, 2>{});
  CHECK(buffer.span().back() == std::byte{0});
}

TEST_CASE("The kernel is told to keep a bound rank's buffer on its node", "[binding]") {
  if (!may_use_first_two_cpus()) return;
  unsigned node = 0;
  const LocalBuffer buffer = on_cpu(1, [&] {
    getcpu(nullptr, &node);
    return LocalBuffer(1 << 20);
  });
  int policy = MPOL_DEFAULT;
  std::array<unsigned long, 16> nodes{};
  if (syscall(SYS_get_mempolicy, &policy, nodes.data(), 1024, buffer.data(), MPOL_F_ADDR) != 0) {
    WARN("skipped: this kernel or container has no memory policies");
    return;
  }
  CHECK(policy != MPOL_DEFAULT);
  CHECK(policy != MPOL_BIND);  // A full node must not end the job.
  CHECK(nodes[0] == 1UL << node);
}

}  // namespace
}  // namespace roundel::test
