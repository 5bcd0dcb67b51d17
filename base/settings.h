#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/log.h"
#include "roundel/info.h"

namespace roundel {

enum class TransportChoice : std::uint8_t { automatic, shm, mpi, tcp, verbs };
enum class AllreduceChoice : std::uint8_t { automatic, one_shot, two_shot };
enum class CrossAllreduceChoice : std::uint8_t { automatic, doubling, direct, halving };
enum class CrossBroadcastChoice : std::uint8_t { automatic, tree, chain };
enum class Binding : std::uint8_t { none, cores };
enum class GpuBackendChoice : std::uint8_t { automatic, nccl, host };
enum class GpuAllreduceChoice : std::uint8_t { automatic, flat, hierarchical, hierarchical_host };
enum class FiniteCheck : std::uint8_t { off, warn, raise };

/// As settings and tuning files spell them, in the order of their enumerations.
inline constexpr auto kAllreduceChoices =
    std::to_array<std::string_view>({"auto", "one_shot", "two_shot"});
inline constexpr auto kCrossAllreduceChoices =
    std::to_array<std::string_view>({"auto", "doubling", "direct", "halving"});
inline constexpr auto kCrossBroadcastChoices =
    std::to_array<std::string_view>({"auto", "tree", "chain"});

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
  TransportChoice transport{};
  std::string iface;
  PortRange ports;
  std::int64_t tcp_streams{};
  std::string rdma_device;
  std::int64_t rdma_gid_index{};
  std::int64_t rdma_traffic_class{};
  std::int64_t rdma_service_level{};
  std::int64_t rdma_pkey_index{};
  Binding bind{};
  AllreduceChoice allreduce{};
  CrossAllreduceChoice cross_allreduce{};
  CrossBroadcastChoice cross_broadcast{};
  std::int64_t chunk_bytes{};
  std::string tuning_file;
  std::int64_t fusion_bytes{};
  std::int64_t batch_delay_us{};
  std::int64_t cache_capacity{};
  Seconds start_timeout{};
  Seconds peer_timeout{};
  GpuBackendChoice gpu_backend{};
  GpuAllreduceChoice gpu_allreduce{};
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
Settings read_settings(const std::map<std::string, std::string>& overrides = {});
void change_setting(Settings& settings, const std::string& name, const std::string& value);

std::vector<SettingInfo> list_settings();

/// Such as 65536, 64K or 8MiB.
std::optional<std::int64_t> parse_bytes(const std::string& text);
/// In the largest of those units that leaves a whole number.
std::string format_bytes(std::int64_t bytes);

}  // namespace roundel
