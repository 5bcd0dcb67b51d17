#include "transports/launch.h"

#include <cstdlib>

#include "base/errors.h"
#include "transports/local_group.h"
#include "transports/mpi/module.h"
#include "transports/secret.h"
#include "transports/tcp/rendezvous.h"

namespace roundel {
namespace {

int count_in(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? static_cast<int>(std::strtol(value, nullptr, 10)) : 0;
}

/// The variable in which an MPI launcher gave the job's size, or null.
const char* mpi_size_variable() {
  if (count_in("OMPI_COMM_WORLD_SIZE") > 0) return "OMPI_COMM_WORLD_SIZE";
  for (const char* variable : {"PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (count_in(variable) > 1) return variable;
  }
  return nullptr;
}

}  // namespace

std::unique_ptr<Bootstrap> detect_launch(const Config& config, const Settings& settings,
                                         const Patience& patience) {
  const bool handed_mpi = config.mpi_comm != nullptr || !config.mpi_ranks.empty();
  if (!settings.rendezvous.empty() && !handed_mpi) {
    if (settings.rank >= settings.size) {
      reject("ROUNDEL_RANK is {}, but ROUNDEL_SIZE is {}", settings.rank, settings.size);
    }
    const std::optional<std::string> secret = given_secret(settings);
    if (!secret) reject("ROUNDEL_RENDEZVOUS is set, but ROUNDEL_SECRET is not");
    const Seat seat{static_cast<int>(settings.rank), static_cast<int>(settings.size)};
    if (settings.rendezvous.find(':') != std::string::npos) {
      return std::make_unique<TcpRendezvous>(
          MeetingPlace::parse(settings.rendezvous), [&] { return *secret; }, seat, patience);
    }
    return std::make_unique<LocalGroup>(settings.rendezvous, *secret, seat.rank, seat.size,
                                        patience);
  }

  const char* variable = mpi_size_variable();
  if (variable == nullptr && !handed_mpi) {
    if (settings.size > 1 || count_in("WORLD_SIZE") > 1) {
      fail(ErrorCode::unsupported,
           "{} shows a job of several ranks, but they have no way to meet; start the program with "
           "`roundel run` or `mpirun`",
           settings.size > 1 ? "ROUNDEL_SIZE" : "WORLD_SIZE");
    }
    if (settings.transport != TransportChoice::mpi) {
      return std::make_unique<LocalGroup>("", "", 0, 1, patience);
    }
  }

  MpiModule& mpi = load_mpi_module();
  const int world_size = mpi.start(patience.deadline);
  if (variable != nullptr && world_size != count_in(variable)) {
    fail(ErrorCode::unsupported,
         "{} shows a job of {} ranks, but {} sees {}; the launcher belongs to another MPI than the "
         "one that Roundel was built with",
         variable, count_in(variable), mpi.library_version(), world_size);
  }
  return mpi.bootstrap(config.mpi_comm, config.mpi_ranks, patience);
}

}  // namespace roundel
