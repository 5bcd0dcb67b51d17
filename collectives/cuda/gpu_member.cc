#include "collectives/cuda/gpu_member.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstdlib>
#include <filesystem>
#include <map>

#include "base/wire.h"
#include "collectives/cuda/compatibility.h"
#include "control/topology/nics.h"

namespace roundel {
namespace {

std::string variable(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? fmt::format("{}={}", name, value) : otherwise;
}

std::string list_nics(const std::vector<Nic>& nics, bool rdma) {
  std::vector<std::string> names;
  for (const Nic& nic : nics) {
    if (nic.is_rdma != rdma) continue;
    names.push_back(rdma ? fmt::format("{} {}", nic.name, fmt::join(nic.ports, " and "))
                         : nic.name);
  }
  return names.empty() ? "none" : fmt::to_string(fmt::join(names, ", "));
}

std::string_view gpudirect_status(const GpuInfo& gpu) {
  if (!gpu.supports_gpudirect) return "not available: the GPU does not support it";
  if (std::filesystem::exists("/sys/module/nvidia_peermem")) return "available";
  return "available only through DMA-BUF, as nvidia-peermem is not loaded";
}

}  // namespace

GpuMember GpuMember::of_this_rank(Gpu& gpu, Device& device, const Topology& topology) {
  GpuMember member;
  member.rank = topology.rank;
  member.device = device.index();
  member.info = device.info();
  member.versions = gpu.versions();
  try {
    member.nccl_version = device.api().nccl_version();
  } catch (const Error& error) {
    member.nccl_problem = error.what();
  }
  member.nccl_host = variable("NCCL_HOSTID", "");
  const std::vector<Nic> nics = nics_by_distance(member.info.pci_bus_id);
  member.nearest_nic = nics.empty() ? "none" : nics.front().name;
  return member;
}

std::string GpuMember::encode() const {
  Writer writer;
  writer.put(rank).put(device).put(info.architecture).put(versions).put(nccl_version);
  for (const auto* text :
       {&info.name, &info.uuid, &info.pci_bus_id, &nccl_problem, &nccl_host, &nearest_nic}) {
    writer.put_text(*text);
  }
  return writer.bytes();
}

GpuMember GpuMember::decode(const std::string& bytes) {
  Reader reader(bytes);
  GpuMember m;
  for (int* number : {&m.rank, &m.device, &m.info.architecture}) *number = reader.get<int>();
  m.versions = reader.get<GpuVersions>();
  m.nccl_version = reader.get<int>();
  for (auto* text : {&m.info.name, &m.info.uuid, &m.info.pci_bus_id, &m.nccl_problem, &m.nccl_host,
                     &m.nearest_nic}) {
    *text = reader.get_text();
  }
  return m;
}

std::optional<std::string> find_nccl_obstacle(std::span<const GpuMember> members) {
  std::map<std::string, int> users;
  for (const GpuMember& member : members) {
    const std::string version = nccl_version_text(member.nccl_version);
    if (!member.nccl_problem.empty()) {
      return fmt::format("rank {} has no NCCL ({})", member.rank, member.nccl_problem);
    }
    if (member.nccl_version < kOldestNccl) {
      return fmt::format("rank {} has NCCL {}, and Roundel needs {} or newer", member.rank, version,
                         nccl_version_text(kOldestNccl));
    }
    if (member.nccl_version != members[0].nccl_version) {
      return fmt::format("rank {} has NCCL {}, but rank {} has NCCL {}", members[0].rank,
                         nccl_version_text(members[0].nccl_version), member.rank, version);
    }
    const auto [user, is_alone] =
        users.try_emplace(member.info.uuid + member.nccl_host, member.rank);
    if (!is_alone) {
      return fmt::format("ranks {} and {} share GPU {} ({}), which NCCL refuses", user->second,
                         member.rank, member.device, member.info.name);
    }
  }
  return std::nullopt;
}

std::optional<std::string> find_mixed_models(std::span<const GpuMember> members) {
  const GpuMember& first = members[0];
  for (const GpuMember& member : members) {
    if (member.info.name == first.info.name) continue;
    return fmt::format(
        "the GPU models are mixed: rank {} has {} (sm_{}) and rank {} has {} (sm_{})", first.rank,
        first.info.name, first.info.architecture, member.rank, member.info.name,
        member.info.architecture);
  }
  return std::nullopt;
}

std::string describe_gpus(std::span<const GpuMember> members) {
  constexpr std::size_t kMaxRows = 16;
  std::string report = "GPUs:";
  for (const GpuMember& m : members.first(std::min(members.size(), kMaxRows))) {
    report += fmt::format(
        "\n  rank {}: GPU {}, {}, sm_{}, {}, nearest NIC {}; driver for CUDA {}, built with CUDA "
        "{}, "
        "NCCL {}",
        m.rank, m.device, m.info.name, m.info.architecture, m.info.pci_bus_id, m.nearest_nic,
        cuda_version_text(m.versions.driver), cuda_version_text(m.versions.runtime),
        m.nccl_version != 0 ? nccl_version_text(m.nccl_version) : "missing");
  }
  if (members.size() > kMaxRows)
    report += fmt::format("\n  and {} more", members.size() - kMaxRows);
  return report;
}

std::string describe_nccl_network(const GpuInfo& gpu, std::string_view nccl_error) {
  const std::vector<Nic> nics = nics_by_distance(gpu.pci_bus_id);
  const auto mentions = [&](std::string_view word) {
    return nccl_error.find(word) != std::string_view::npos;
  };
  const bool blames_rdma =
      mentions("gid") || mentions("GID") || mentions("ibv_") || mentions("NET/IB");
  return fmt::format(
      "Interfaces, nearest first: {} ({}). RDMA ports, nearest first: {} ({}, {}). GPUDirect RDMA "
      "is {}. {}; NCCL_DEBUG=INFO shows more",
      list_nics(nics, false), variable("NCCL_SOCKET_IFNAME", "NCCL chooses"), list_nics(nics, true),
      variable("NCCL_IB_HCA", "NCCL chooses"), variable("NCCL_IB_GID_INDEX", "automatic GID"),
      gpudirect_status(gpu),
      blames_rdma
          ? "Set NCCL_IB_GID_INDEX to a RoCE v2 entry of the port, or NCCL_IB_HCA to a port "
            "that works, or use sockets with NCCL_IB_DISABLE=1"
          : "Set NCCL_SOCKET_IFNAME to an interface that reaches all hosts");
}

}  // namespace roundel
