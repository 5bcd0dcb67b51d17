#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/log.h"
#include "roundel/info.h"

namespace roundel {

enum class Binding : std::uint8_t { none, cores };
enum class GpuBackendChoice : std::uint8_t { automatic, nccl, host };
enum class FiniteCheck : std::uint8_t { off, warn, raise };

/// The names that some settings accept besides "auto". They come from the tables of fabrics and of
/// algorithms, which lie in higher layers.
struct SettingChoices {
  std::vector<std::string> transport;
  std::vector<std::string> allreduce;
  std::vector<std::string> cross_allreduce;
  std::vector<std::string> cross_broadcast;
  std::vector<std::string> gpu_allreduce;
};

/// Both ends count. Port 0 is any that is free.
struct PortRange {
  int first = 0;
  int last = 0;
};

/// The table in settings_table.cc names, bounds and explains each field.
struct Settings {
  LogLevel log_level{};
  std::string log_file;
  std::int64_t log_time{};
  std::string transport = "auto";
  std::string iface;
  PortRange ports;
  std::int64_t tcp_streams{};
  std::string rdma_device;
  std::int64_t rdma_gid_index{};
  std::int64_t rdma_traffic_class{};
  std::int64_t rdma_service_level{};
  std::int64_t rdma_pkey_index{};
  Binding bind{};
  std::string allreduce = "auto";
  std::string cross_allreduce = "auto";
  std::string cross_broadcast = "auto";
  std::int64_t chunk_bytes{};
  std::string tuning_file;
  std::int64_t fusion_bytes{};
  std::int64_t batch_delay_us{};
  std::int64_t cache_capacity{};
  Seconds start_timeout{};
  Seconds peer_timeout{};
  GpuBackendChoice gpu_backend{};
  std::string gpu_allreduce = "auto";
  FiniteCheck check_finite{};
  Seconds stall_warning{};
  Seconds stall_timeout{};
  Seconds deadlock_timeout{};
  std::int64_t caller_threads{};
  Seconds grace_period{};
  std::string commit_dir;
  std::string resume;
  std::string dump_dir;
  std::string timeline;
  std::int64_t timeline_mark_cycles{};
  std::int64_t timeline_bytes{};
  std::string host_id;
  std::int64_t rank{};
  std::int64_t size{};
  std::string rendezvous;
  std::string secret;
  std::string secret_file;
  std::string job;
  std::string launcher;
  std::int64_t worker{};
  std::int64_t slot{};

  /// Which generation of an elastic job this is, as the launcher has said. Otherwise -1.
  int generation = -1;

  /// The settings that all ranks must share, each in one spelling.
  std::map<std::string, std::string> shared;
  /// Those that differ from their defaults, but for the secret.
  std::map<std::string, std::string> changed;
  /// Those that were given by their own names, and not by Horovod's or left to their defaults.
  std::set<std::string> named;
};

/// Takes each setting from `overrides`, or else its variable, or else Horovod's, or else its
/// default.
Settings read_settings(const std::map<std::string, std::string>& overrides,
                       const SettingChoices& choices);
void change_setting(Settings& settings, const std::string& name, const std::string& value,
                    const SettingChoices& choices);

std::vector<SettingInfo> list_settings(const SettingChoices& choices);

/// Such as 65536, 64K or 8MiB.
std::optional<std::int64_t> parse_bytes(const std::string& text);
/// In the largest of those units that leaves a whole number.
std::string format_bytes(std::int64_t bytes);

}  // namespace roundel
