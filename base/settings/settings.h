// The values of the ROUNDEL_* settings, and the functions that read them.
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

/// The values that some settings accept besides "auto". The caller passes them in, since they come
/// from the fabric and algorithm tables in higher layers.
struct SettingChoices {
  std::vector<std::string> transport;
  std::vector<std::string> allreduce;
  std::vector<std::string> cross_allreduce;
  std::vector<std::string> cross_broadcast;
  std::vector<std::string> gpu_allreduce;
};

/// An inclusive range. Port 0 means any free port.
struct PortRange {
  int first = 0;
  int last = 0;
};

/// table.cc gives each field's variable, range and description.
struct Settings {
  LogLevel log_level{};
  std::string log_file;
  std::int64_t log_time{};
  std::string transport = "auto";
  std::string iface;
  PortRange ports;
  std::int64_t tcp_streams{};
  std::int64_t tcp_threads{};
  std::string tcp_congestion;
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
  std::int64_t single_copy{};
  std::int64_t fusion_bytes{};
  std::int64_t batch_delay_us{};
  std::int64_t cache_capacity{};
  Seconds start_timeout{};
  Seconds peer_timeout{};
  GpuBackendChoice gpu_backend{};
  std::string gpu_allreduce = "auto";
  FiniteCheck check_finite{};
  Seconds straggler_warning{};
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
  std::int64_t metrics_port{};
  std::string metrics_address;
  std::int64_t serve_torch_distributed{};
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

  /// The generation of an elastic job, as assigned by the launcher. It is -1 in any other job.
  int generation = -1;

  /// The settings that must be equal on all ranks, with their values in canonical form.
  std::map<std::string, std::string> shared;
  /// The settings that differ from their defaults, except for the secret.
  std::map<std::string, std::string> changed;
  /// The settings that were given explicitly under their ROUNDEL_* names.
  std::set<std::string> named;
};

/// Reads each setting from the first of these that has it: `overrides`, its own variable, Horovod's
/// variable, its default.
Settings read_settings(const std::map<std::string, std::string>& overrides,
                       const SettingChoices& choices);
void change_setting(Settings& settings, const std::string& name, const std::string& value,
                    const SettingChoices& choices);

std::vector<SettingInfo> list_settings(const SettingChoices& choices);

/// Parses a size such as 65536, 64K or 8MiB.
std::optional<std::int64_t> parse_bytes(const std::string& text);
/// Formats a size in the largest unit (K, M or G) that gives a whole number.
std::string format_bytes(std::int64_t bytes);

}  // namespace roundel
