#include "base/settings/horovod_variables.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <sstream>

#include "base/settings/spelling.h"

namespace roundel {
namespace {

/// Returns the value for Roundel's setting, or an empty string to leave the setting unchanged.
using Conversion = std::function<std::string(HorovodReading& reading)>;

struct HorovodVariable {
  const char* name;
  const char* setting;
  Conversion convert;
  const char* meaning;
};

HorovodReading horovod_value(const std::string& name) {
  HorovodReading reading;
  reading.info.name = "HOROVOD_" + name;
  const char* value = std::getenv(reading.info.name.c_str());
  reading.given = trimmed(value != nullptr ? value : "");
  return reading;
}

/// Parses as Horovod does: the number at the start of the text, or 0 if there is none.
double leading_number(HorovodReading& reading) {
  std::string_view text = reading.given;
  if (text.starts_with('+')) text.remove_prefix(1);
  double number = 0;
  const char* rest = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  if (rest == text.data() + text.size() && std::isfinite(number)) return number;
  if (!std::isfinite(number)) number = 0;
  reading.warning =
      fmt::format("{} is '{}', which counts as {}, as in Horovod; give a plain number",
                  reading.info.name, reading.given, number);
  return number;
}

std::string clamped_integer(double number, double low, double high) {
  return std::to_string(static_cast<std::int64_t>(std::clamp(number, low, high)));
}

Conversion within(double low, double high) {
  return
      [=](HorovodReading& reading) { return clamped_integer(leading_number(reading), low, high); };
}

Conversion flag(const char* on, const char* off = "") {
  return [=](HorovodReading& reading) { return leading_number(reading) >= 1 ? on : off; };
}

std::string seconds_unless_0(HorovodReading& reading) {
  const double seconds = leading_number(reading);
  return seconds > 0 ? clamped_integer(seconds, 1, 1e6) : "";
}

/// In Horovod this limits only the launcher, and ranks may call `init` arbitrarily late. So it may
/// raise Roundel's timeout, but never lower it.
std::string longer_start_timeout(HorovodReading& reading) {
  constexpr double kDefaultSeconds = 300;
  const double seconds = leading_number(reading);
  return seconds > kDefaultSeconds ? clamped_integer(seconds, 1, 1e6) : "";
}

std::string level_name(HorovodReading& reading) {
  const std::string level = lowered(reading.given);
  for (const char* known : {"trace", "debug", "info", "warning", "error", "fatal"}) {
    if (level == known) return known;
  }
  reading.warning = fmt::format(
      "{} is '{}', which counts as warning, as in Horovod; give trace, debug, info, warning, "
      "error or fatal",
      reading.info.name, reading.given);
  return "warning";
}

std::string as_given(const HorovodReading& reading) { return reading.given; }

std::string timeline_path(const HorovodReading& reading) {
  return reading.given == "DYNAMIC" ? "" : reading.given;
}

std::vector<HorovodVariable> horovod_table() {
  const auto ignored = [](const char* name, const char* why) {
    return HorovodVariable{name, "", nullptr, why};
  };
  constexpr const char* kTuning = "`roundel tune` measures the algorithms before a job";
  constexpr const char* kLaunch = "the launch decides whether MPI is used";
  return {
      {"FUSION_THRESHOLD", "ROUNDEL_FUSION_BYTES", within(0, 1 << 30), "bytes, up to 1G"},
      {"CACHE_CAPACITY", "ROUNDEL_CACHE_CAPACITY", within(1, 1 << 24), "0 becomes 1"},
      {"TORUS_ALLREDUCE", "ROUNDEL_GPU_ALLREDUCE", flag("hierarchical"), "1 becomes hierarchical"},
      {"HIERARCHICAL_ALLREDUCE", "ROUNDEL_GPU_ALLREDUCE", flag("hierarchical_host"),
       "1 becomes hierarchical_host"},
      {"TIMELINE", "ROUNDEL_TIMELINE", timeline_path, "a path; DYNAMIC starts none"},
      {"TIMELINE_MARK_CYCLES", "ROUNDEL_TIMELINE_MARK_CYCLES", flag("1", "0"), "0 or 1"},
      {"STALL_CHECK_DISABLE", "ROUNDEL_STALL_WARNING", flag("0"), "1 becomes 0, for never"},
      {"STALL_CHECK_DISABLE", "ROUNDEL_STALL_TIMEOUT", flag("0"), "1 becomes 0, for never"},
      {"STALL_CHECK_TIME_SECONDS", "ROUNDEL_STALL_WARNING", within(1, 1e6), "seconds, at least 1"},
      {"STALL_SHUTDOWN_TIME_SECONDS", "ROUNDEL_STALL_TIMEOUT", within(0, 1e6),
       "seconds; 0 is never"},
      {"LOG_LEVEL", "ROUNDEL_LOG_LEVEL", level_name, "the same names"},
      {"LOG_HIDE_TIME", "ROUNDEL_LOG_TIME", flag("0", "1"), "1 becomes 0"},
      {"START_TIMEOUT", "ROUNDEL_START_TIMEOUT", longer_start_timeout,
       "seconds, if they are more than the default"},
      {"GLOO_TIMEOUT_SECONDS", "ROUNDEL_PEER_TIMEOUT", seconds_unless_0, "seconds"},
      {"GLOO_IFACE", "ROUNDEL_IFACE", as_given, "an interface's name"},
      // These make ranks that Horovod's own launcher started fail, instead of each training alone.
      {"RANK", "ROUNDEL_RANK", within(0, (1 << 20) - 1), "the launcher sets it"},
      {"SIZE", "ROUNDEL_SIZE", within(1, 1 << 20), "the launcher sets it"},
      ignored("CYCLE_TIME", "there is no cycle, and an operation starts when it is waited for"),
      ignored("HIERARCHICAL_ALLGATHER",
              "on CPUs, an allgather across hosts is always hierarchical"),
      ignored("AUTOTUNE", kTuning),
      ignored("AUTOTUNE_LOG", kTuning),
      ignored("AUTOTUNE_WARMUP_SAMPLES", kTuning),
      ignored("AUTOTUNE_STEPS_PER_SAMPLE", kTuning),
      ignored("AUTOTUNE_BAYES_OPT_MAX_SAMPLES", kTuning),
      ignored("AUTOTUNE_GAUSSIAN_PROCESS_NOISE", kTuning),
      ignored("CONTROLLER", kLaunch),
      ignored("CPU_OPERATIONS", "the collectives are Roundel's own, over ROUNDEL_TRANSPORT"),
      ignored("MPI_THREADS_DISABLE", "Roundel always asks MPI for threads, and works without them"),
      ignored("NUM_NCCL_STREAMS", "Roundel chooses its own streams"),
      ignored("THREAD_AFFINITY", "no thread is pinned alone, but ROUNDEL_BIND pins whole ranks"),
      ignored("BATCH_D2D_MEMCOPIES", "copies on a GPU are always batched"),
      ignored("DISABLE_GROUP_FUSION", "on CPUs, results do not depend on fusion"),
      ignored("DYNAMIC_PROCESS_SETS", "process sets can always be added and removed"),
      ignored("ENABLE_ASYNC_COMPLETION", "operations on a GPU always complete asynchronously"),
      ignored("ENABLE_XLA_OPS", "there are no operations for XLA"),
      ignored("DISABLE_NVTX_RANGES", "there are no NVTX ranges"),
      ignored("CCL_CACHE", "oneCCL is not used"),
      ignored("ADASUM_MPI_CHUNK_SIZE", "Adasum does not need it"),
  };
}

}  // namespace

std::vector<HorovodReading> read_horovod_variables() {
  std::vector<HorovodReading> readings;
  for (const HorovodVariable& variable : horovod_table()) {
    HorovodReading& reading = readings.emplace_back(horovod_value(variable.name));
    reading.info.setting = variable.setting;
    reading.info.meaning = variable.meaning;
    if (variable.convert && !reading.given.empty()) reading.info.gives = variable.convert(reading);
  }
  return readings;
}

std::vector<std::string> other_horovod_variables() {
  std::istringstream list(R"(
      LOCAL_RANK LOCAL_SIZE CROSS_RANK CROSS_SIZE HOSTNAME GLOO_RENDEZVOUS_ADDR GLOO_RENDEZVOUS_PORT
      ELASTIC ELASTIC_TIMEOUT SECRET_KEY
      SPARK_START_TIMEOUT SPARK_PYTHONPATH SPARK_WORK_DIR SPARK_USE_LOCAL_RANK_GPU_INDEX
      WITH_PYTORCH WITH_TENSORFLOW WITH_MXNET WITH_MPI WITH_GLOO
      WITHOUT_PYTORCH WITHOUT_TENSORFLOW WITHOUT_MXNET WITHOUT_MPI WITHOUT_GLOO
      GPU GPU_OPERATIONS GPU_ALLREDUCE GPU_ALLGATHER GPU_BROADCAST GPU_ALLTOALL GPU_REDUCESCATTER
      ALLOW_MIXED_GPU_IMPL NCCL_HOME NCCL_INCLUDE NCCL_LIB NCCL_LINK CUDA_HOME ROCM_HOME
      BUILD_CUDA_CC_LIST BUILD_ARCH_FLAGS CMAKE DEBUG SKIP_COMPILE LOCAL_VERSION VERSION)");
  std::vector<std::string> names;
  for (std::string name; list >> name;) names.push_back("HOROVOD_" + name);
  return names;
}

}  // namespace roundel
