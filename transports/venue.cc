#include "transports/venue.h"

#include <algorithm>

#include "base/errors.h"
#include "transports/variables.h"

namespace roundel {
namespace {

std::string required_text(const char* variable, const char* size_variable) {
  if (!is_set(variable)) {
    fail(ErrorCode::unsupported,
         "{} shows a job of several ranks, but without {} they have no way to meet; set it, or "
         "start the program with `roundel run`",
         size_variable, variable);
  }
  return text_in(variable);
}

Seat seat_in(const char* rank_variable, const char* size_variable) {
  const int size = number_in(size_variable).value_or(1);
  if (size <= 1) return {};
  required_text(rank_variable, size_variable);
  return {number_in(rank_variable, size - 1).value_or(0), size};
}

}  // namespace

Seat torch_seat() { return seat_in("RANK", "WORLD_SIZE"); }

Venue torch_venue() {
  constexpr int kUsualMasterPort = 29500;
  const Seat seat = torch_seat();
  const int master_port = number_in("MASTER_PORT", 65535).value_or(kUsualMasterPort);
  const bool is_torchrun = is_set("TORCHELASTIC_RUN_ID");
  return {.seat = seat,
          .job = fmt::format("torch-{}-{}", master_port, text_in("TORCHELASTIC_RUN_ID")),
          .host = required_text("MASTER_ADDR", "WORLD_SIZE"),
          // MASTER_PORT itself belongs to the store of torchrun or of torch.distributed.
          .port = master_port < 65535 ? master_port + 1 : master_port - 1,
          .is_one_host = is_torchrun && number_in("LOCAL_WORLD_SIZE") == seat.size,
          .may_use_home = is_torchrun};
}

Seat slurm_seat() { return seat_in("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"); }

Venue slurm_venue() {
  // Below the ports that Linux hands out. Jobs and steps with nearby numbers never share one.
  constexpr int kFirstPort = 20000;
  constexpr int kPorts = 9001;
  constexpr int kPortsPerJob = 64;
  const std::string job = required_text("SLURM_JOB_ID", "SLURM_STEP_NUM_TASKS");
  const std::string step = required_text("SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS");
  const auto number = [](const std::string& id) { return std::strtoull(id.c_str(), nullptr, 10); };
  return {
      .seat = slurm_seat(),
      .job = fmt::format("slurm-{}.{}", job, step),
      .host = first_slurm_node(required_text("SLURM_STEP_NODELIST", "SLURM_STEP_NUM_TASKS")),
      .port = kFirstPort + static_cast<int>((kPortsPerJob * number(job) + number(step)) % kPorts),
      .is_one_host = number_in("SLURM_STEP_NUM_NODES") == 1,
      .may_use_home = true};
}

std::string first_slurm_node(std::string_view nodes) {
  std::string name;
  while (!nodes.empty() && nodes.front() != ',') {
    if (nodes.front() == '[') {
      name += nodes.substr(1, nodes.find_first_of("-,]") - 1);
      nodes.remove_prefix(std::min(nodes.find(']'), nodes.size() - 1));
    } else {
      name += nodes.front();
    }
    nodes.remove_prefix(1);
  }
  return name;
}

}  // namespace roundel
