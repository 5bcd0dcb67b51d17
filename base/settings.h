#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/log.h"
#include "roundel/info.h"

namespace roundel {

enum class TransportChoice : std::uint8_t { automatic, shm, mpi };
enum class AllreduceChoice : std::uint8_t { automatic, one_shot, two_shot };
enum class GpuBackendChoice : std::uint8_t { automatic, nccl, host };
enum class GpuAllreduceChoice : std::uint8_t { automatic, flat, hierarchical, hierarchical_host };
enum class FiniteCheck : std::uint8_t { off, warn };

/// The table in settings.cc names, bounds and explains each field.
struct Settings {
  LogLevel log_level{};
  TransportChoice transport{};
  AllreduceChoice allreduce{};
  std::int64_t fusion_bytes{};
  std::int64_t batch_delay_us{};
  std::int64_t cache_capacity{};
  Seconds start_timeout{};
  GpuBackendChoice gpu_backend{};
  GpuAllreduceChoice gpu_allreduce{};
  FiniteCheck check_finite{};
  Seconds stall_warning{};
  Seconds stall_timeout{};
  std::string host_id;
  std::int64_t rank{};
  std::int64_t size{};
  std::string rendezvous;
  std::string secret;

  /// The settings that all ranks must share, each in one spelling.
  std::map<std::string, std::string> shared;
};

/// Takes each setting from `overrides`, or else the environment, or else its default.
Settings read_settings(const std::map<std::string, std::string>& overrides = {});

std::vector<SettingInfo> list_settings();

}  // namespace roundel
