#include "runtime/startup/launch.h"

#include <unistd.h>

#include "base/errors.h"
#include "control/agent/agent_client.h"
#include "control/bootstrap/local_rendezvous.h"
#include "control/bootstrap/rendezvous_parameters.h"
#include "control/bootstrap/secret.h"
#include "control/bootstrap/tcp_rendezvous.h"
#include "control/bootstrap/variables.h"
#include "transports/mpi/choice.h"
#include "transports/mpi/module.h"

namespace roundel {
namespace {

enum class LauncherKind : std::uint8_t { none, mpi_launcher, srun, torch };

/// Launchers nest, as in `srun torchrun`, and each sets its variables. The innermost one wins.
LauncherKind detect_launcher() {
  const bool is_torchrun = env_is_set("TORCHELASTIC_RUN_ID");
  if (is_torchrun && env_number("WORLD_SIZE") > 1) return LauncherKind::torch;
  const std::optional<MpiLauncher> launcher = find_mpi_launcher();
  if (launcher && launcher->is_exclusive) return LauncherKind::mpi_launcher;
  if (is_torchrun) return LauncherKind::torch;
  if (const int tasks = env_number("SLURM_STEP_NUM_TASKS").value_or(1); tasks > 1) {
    if (is_in_interactive_slurm_shell()) {
      return env_is_set("WORLD_SIZE") ? LauncherKind::torch : LauncherKind::none;
    }
    const bool has_spawned_ranks = env_is_set("RANK") && env_number("WORLD_SIZE") > tasks;
    return has_spawned_ranks ? LauncherKind::torch : LauncherKind::srun;
  }
  if (launcher && launcher->size != 1) return LauncherKind::mpi_launcher;
  return env_is_set("WORLD_SIZE") ? LauncherKind::torch : LauncherKind::none;
}

class Launch {
 public:
  Launch(const Config& config, const Settings& settings, const Deadline& deadline)
      : config_(config), settings_(settings), deadline_(deadline) {}

  std::unique_ptr<Bootstrap> rendezvous() const {
    if (config_.mpi_comm != nullptr || !config_.mpi_ranks.empty()) return through_mpi();
    if (!settings_.rendezvous.empty()) return from_settings();
    switch (detect_launcher()) {
      case LauncherKind::mpi_launcher: return through_mpi();
      case LauncherKind::srun:
        return mpi_works_under_srun() ? through_mpi() : from_parameters(slurm_rendezvous());
      case LauncherKind::torch:
        return torch_rank().size > 1 ? from_parameters(torch_rendezvous()) : alone();
      case LauncherKind::none: break;
    }
    return alone();
  }

 private:
  std::unique_ptr<Bootstrap> alone() const {
    if (settings_.size > 1) {
      fail(ErrorCode::unsupported,
           "ROUNDEL_SIZE shows a job of several ranks, but without ROUNDEL_RENDEZVOUS they have no "
           "way to meet; set it, or start the program with `roundel run`");
    }
    if (settings_.transport == "mpi") return through_mpi();
    return std::make_unique<LocalRendezvous>("", Key(), 0, 1, deadline_);
  }

  std::unique_ptr<Bootstrap> through_mpi() const {
    MpiModule& mpi = load_mpi_module();
    // MPI_Init busy-polls and cannot be interrupted. This connection tells the agent that the rank
    // is waiting, so that it does not mistake the CPU use for progress.
    const Socket waiting_in_init = connect_to_agent(settings_.launcher);
    const int world_size = mpi.start(deadline_.time);
    std::optional<MpiLauncher> launcher = find_mpi_launcher();
    if (!launcher && env_is_set("SLURM_STEP_NUM_TASKS")) {
      launcher = {.name = "srun without --mpi", .size = env_number("SLURM_STEP_NUM_TASKS")};
    }
    if (launcher && (launcher->size.value_or(world_size) != world_size ||
                     (launcher->has_peers && world_size == 1))) {
      fail(ErrorCode::unsupported,
           "{} started a job of {} ranks, but {} sees {}; the launcher belongs to another MPI than "
           "the one that this program uses",
           launcher->name, launcher->size ? std::to_string(*launcher->size) : "several",
           mpi.library_version(), world_size);
    }
    return mpi.bootstrap(config_.mpi_comm, config_.mpi_ranks, deadline_);
  }

  /// Open MPI aborts a process that initializes it without a PMI that it supports, so check first.
  bool mpi_works_under_srun() const {
    const std::optional<MpiLauncher> launcher = find_mpi_launcher();
    if (settings_.transport == "mpi") {
      if (launcher || mpi_is_started()) return true;
      reject(
          "ROUNDEL_TRANSPORT is mpi, but srun offers MPI no way to start; give it --mpi=pmix "
          "for Open MPI, or --mpi=pmi2 for MPICH and Intel MPI");
    }
    const bool is_worth_trying =
        mpi_is_started() ? can_use_mpi(MpiFamily::open_mpi) || can_use_mpi(MpiFamily::mpich)
                         : launcher && can_use_mpi(launcher->family);
    return is_worth_trying && load_mpi_module().start(deadline_.time) == slurm_rank().size;
  }

  RankAndSize given_rank() const {
    if (!env_is_set("ROUNDEL_SIZE") && !config_.settings.contains("ROUNDEL_SIZE")) {
      const LauncherKind kind = detect_launcher();
      if (kind == LauncherKind::torch) return torch_rank();
      if (kind == LauncherKind::srun) return slurm_rank();
      if (kind == LauncherKind::mpi_launcher) {
        reject("ROUNDEL_RENDEZVOUS is set, but ROUNDEL_SIZE is not; under mpirun, set neither");
      }
    }
    if (settings_.rank >= settings_.size) {
      reject("ROUNDEL_RANK is {}, but ROUNDEL_SIZE is {}", settings_.rank, settings_.size);
    }
    return {static_cast<int>(settings_.rank), static_cast<int>(settings_.size)};
  }

  std::unique_ptr<Bootstrap> from_settings() const {
    const RankAndSize self = given_rank();
    const std::optional<std::string> secret = given_secret(settings_);
    if (!secret) {
      reject(
          "ROUNDEL_RENDEZVOUS is set, but ROUNDEL_SECRET is not, and neither is "
          "ROUNDEL_SECRET_FILE");
    }
    const bool is_launchers_job = !config_.settings.contains("ROUNDEL_RENDEZVOUS");
    const auto exit_check = std::make_shared<RankExitCheck>(
        is_launchers_job ? settings_.launcher : "", self.rank, self.size);
    // The bootstrap keeps this deadline after the rendezvous, when another rank may legitimately
    // exit first. The weak pointer ends the check for missing ranks at that point.
    const auto check = [given = deadline_.check_interrupt,
                        weak_roll_call = std::weak_ptr(exit_check)] {
      if (given) given();
      if (const auto open = weak_roll_call.lock()) open->check();
    };
    const Deadline deadline{deadline_.time, check};
    if (settings_.rendezvous.find(':') == std::string::npos) {
      return std::make_unique<LocalRendezvous>(settings_.rendezvous, Key(*secret), self.rank,
                                               self.size, deadline);
    }
    return std::make_unique<TcpRendezvous>(
        RendezvousAddress::parse(settings_.rendezvous), [&] { return Key(*secret); }, self,
        settings_.iface, deadline);
  }

  std::unique_ptr<Bootstrap> from_parameters(const RendezvousParameters& parameters) const {
    const RankAndSize self = parameters.rank_and_size;
    const std::optional<std::string> secret = given_secret(settings_);
    RendezvousAddress address{parameters.hosts,
                              settings_.ports.first > 0 ? settings_.ports.first : parameters.port};
    if (parameters.is_one_host || (address.is_loopback() && !secret && !parameters.may_use_home)) {
      // A local socket lets in only the same user, so it needs no secret.
      return std::make_unique<LocalRendezvous>(fmt::format("{}-{}", geteuid(), parameters.job),
                                               Key(secret.value_or("")), self.rank, self.size,
                                               deadline_);
    }
    // As PyTorch allows, rank 0 may be told "localhost" while the others are told its address.
    if (self.rank == 0 && address.is_loopback()) address.hosts = {"0.0.0.0"};
    if (!secret && !parameters.may_use_home) {
      reject(
          "a job that is started with RANK, WORLD_SIZE and MASTER_ADDR needs a secret; give all "
          "ranks the same random ROUNDEL_SECRET, or a ROUNDEL_SECRET_FILE that holds it");
    }
    const auto key = [&] {
      return secret ? Key(*secret) : key_from_home(parameters.job, self.rank == 0);
    };
    return std::make_unique<TcpRendezvous>(address, key, self, settings_.iface, deadline_);
  }

  const Config& config_;
  const Settings& settings_;
  const Deadline& deadline_;
};

}  // namespace

std::unique_ptr<Bootstrap> detect_launch(const Config& config, const Settings& settings,
                                         const Deadline& deadline) {
  return Launch(config, settings, deadline).rendezvous();
}

}  // namespace roundel
