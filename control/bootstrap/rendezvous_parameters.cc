#include "control/bootstrap/rendezvous_parameters.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <set>

#include "base/errors.h"
#include "control/bootstrap/variables.h"

namespace roundel {
namespace {

std::string required_text(const char* variable, const char* size_variable) {
  if (!env_is_set(variable)) {
    fail(ErrorCode::unsupported,
         "{} shows a job of several ranks, but without {} they have no way to meet; set it, or "
         "start the program with `roundel run`",
         size_variable, variable);
  }
  return env_text(variable);
}

RankAndSize rank_and_size_from(const char* rank_variable, const char* size_variable) {
  const int size = env_number(size_variable).value_or(1);
  if (size <= 1) return {};
  required_text(rank_variable, size_variable);
  return {env_number(rank_variable, size - 1).value_or(0), size};
}

std::string master_host() {
  const std::string host = required_text("MASTER_ADDR", "WORLD_SIZE");
  return host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
}

/// Appends the names that one pattern expands to, one pair of brackets at a time.
void expand_nodes(const std::string& pattern, std::size_t limit, std::vector<std::string>& names) {
  const std::size_t open = pattern.find('[');
  if (open == std::string::npos) {
    if (names.size() < limit) names.push_back(pattern);
    return;
  }
  const std::size_t close = pattern.find(']', open);
  const auto expect = [&](bool holds) {
    if (!holds) reject("SLURM_STEP_NODELIST has '{}', which is no list of nodes", pattern);
  };
  expect(close != std::string::npos);
  for (const char* next = &pattern[open]; next != &pattern[close];) {
    const char* digits = next + 1;
    std::uint32_t first = 0;
    auto parsed = std::from_chars(digits, &pattern[close], first);
    const std::ptrdiff_t width = parsed.ptr - digits;
    std::uint32_t last = first;
    if (*parsed.ptr == '-') parsed = std::from_chars(parsed.ptr + 1, &pattern[close], last);
    next = parsed.ptr;
    expect(width > 0 && parsed.ec == std::errc{} && first <= last &&
           (*next == ',' || *next == ']'));
    for (std::uint64_t number = first; number <= last && names.size() < limit; ++number) {
      expand_nodes(fmt::format("{}{:0{}}{}", pattern.substr(0, open), number, width,
                               pattern.substr(close + 1)),
                   limit, names);
    }
  }
}

}  // namespace

RankAndSize torch_rank() { return rank_and_size_from("RANK", "WORLD_SIZE"); }

RendezvousParameters torch_rendezvous() {
  constexpr int kDefaultMasterPort = 29500;
  const RankAndSize own = torch_rank();
  const int master_port = env_number("MASTER_PORT", 65535).value_or(kDefaultMasterPort);
  const bool is_torchrun = env_is_set("TORCHELASTIC_RUN_ID");
  return {.rank_and_size = own,
          .job = fmt::format("torch-{}-{}", master_port, env_text("TORCHELASTIC_RUN_ID")),
          .hosts = {master_host()},
          // MASTER_PORT itself is used by the TCPStore of torchrun or torch.distributed.
          .port = master_port < 65535 ? master_port + 1 : master_port - 1,
          .is_one_host = env_number("LOCAL_WORLD_SIZE") == own.size,
          .may_use_home = is_torchrun};
}

RankAndSize slurm_rank() { return rank_and_size_from("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"); }

RendezvousParameters slurm_rendezvous() {
  // The range lies below Linux's ephemeral ports. Jobs and steps with nearby ids get different
  // ports.
  constexpr int kFirstPort = 20000;
  constexpr int kPorts = 9001;
  constexpr int kPortsPerJob = 64;
  const std::string job = required_text("SLURM_JOB_ID", "SLURM_STEP_NUM_TASKS");
  const std::string step = required_text("SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS");
  // Task 0 is on the first node, unless the user has placed the tasks one by one, or the step is
  // heterogeneous, for which Slurm sorts the nodes by name.
  const bool is_anywhere =
      env_text("SLURM_DISTRIBUTION").starts_with("arbitrary") || env_is_set("SLURM_HET_SIZE");
  const std::size_t candidates = is_anywhere ? 256 : 1;
  const auto number = [](const std::string& id) { return std::strtoull(id.c_str(), nullptr, 10); };
  return {
      .rank_and_size = slurm_rank(),
      .job = fmt::format("slurm-{}.{}", job, step),
      .hosts =
          slurm_nodes(required_text("SLURM_STEP_NODELIST", "SLURM_STEP_NUM_TASKS"), candidates),
      .port = kFirstPort + static_cast<int>((kPortsPerJob * number(job) + number(step)) % kPorts),
      .is_one_host = env_number("SLURM_STEP_NUM_NODES") == 1,
      .may_use_home = true};
}

bool is_in_interactive_slurm_shell() {
  if (!env_is_set("SLURM_PTY_PORT") || !env_is_set("SLURM_TASK_PID")) return false;
  std::ifstream task("/proc/" + env_text("SLURM_TASK_PID") + "/cmdline");
  std::string word;
  std::getline(task, word, '\0');
  const std::set<std::string> shells{"bash", "sh", "zsh", "fish", "tcsh", "csh", "ksh", "dash"};
  if (!shells.contains(std::filesystem::path(word).filename())) return false;
  // With a script or a command, the shell of every task runs the program.
  while (std::getline(task, word, '\0')) {
    if (!word.starts_with('-')) return false;
  }
  return true;
}

std::vector<std::string> slurm_nodes(std::string_view list, std::size_t limit) {
  std::vector<std::string> names;
  for (std::size_t start = 0, end = 0; end <= list.size(); ++end) {
    if (end < list.size() && list[end] == '[') end = std::min(list.find(']', end), list.size());
    if (end < list.size() && list[end] != ',') continue;
    expand_nodes(std::string(list.substr(start, end - start)), limit, names);
    start = end + 1;
  }
  return names;
}

}  // namespace roundel
