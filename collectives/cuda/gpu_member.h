// What the members tell each other about their GPUs at start-up, and the checks and reports that
// are made from it.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "collectives/cuda/gpu.h"

namespace roundel {

/// One member's GPU and library versions.
struct GpuMember {
  static GpuMember of_this_rank(Gpu& gpu, Device& device, const Topology& topology);
  static GpuMember decode(const std::string& bytes);
  std::string encode() const;

  int rank = 0;
  int device = 0;
  GpuInfo info;
  GpuVersions versions;
  int nccl_version = 0;
  std::string nccl_problem;  ///< Why NCCL cannot be loaded.
  /// NCCL_HOSTID. NCCL refuses two ranks on one GPU only if it considers them to be on one host.
  std::string nccl_host;
  std::string nearest_nic;
};

/// Why these members cannot use NCCL together, if that is known without trying.
std::optional<std::string> find_nccl_obstacle(std::span<const GpuMember> members);
/// Names two different GPU models, if there are any.
std::optional<std::string> find_mixed_models(std::span<const GpuMember> members);
/// The GPUs' part of the start-up report.
std::string describe_gpus(std::span<const GpuMember> members);

/// Context for an error from NCCL's start-up: this host's network devices, and the settings that
/// can work round the failure.
std::string describe_nccl_network(const GpuInfo& gpu, std::string_view nccl_error);

}  // namespace roundel
