#include "runtime/startup/elastic.h"

#include <algorithm>
#include <atomic>

#include "base/errors.h"
#include "control/agent/membership.h"
#include "runtime/startup/settings.h"

namespace roundel {
namespace {

constexpr int kMostFailedStarts = 10;
/// All workers are already waiting when they are assigned their ranks, so the rendezvous is quick.
constexpr Seconds kLeastRendezvousTimeout{10};

/// Whether this worker was in an earlier generation. If so, it may hold the job's state, and its
/// setup is known to work.
std::atomic<bool> has_been_member = false;

Seconds rendezvous_timeout(const Settings& settings) {
  if (settings.peer_timeout == Seconds(0)) return settings.start_timeout;
  return std::min(settings.start_timeout, std::max(settings.peer_timeout, kLeastRendezvousTimeout));
}

/// A new worker that cannot start fails the rendezvous for all, so it is the one that must give up.
bool is_worth_another_try(const Error& error) {
  return has_been_member || error.code() == ErrorCode::peer_lost ||
         error.code() == ErrorCode::system;
}

}  // namespace

std::shared_ptr<Coordinator> join_next_generation(const Config& config, const Settings& settings,
                                                  const StartCoordinator& start_coordinator) {
  if (config.mpi_comm != nullptr || !config.mpi_ranks.empty()) {
    reject("an elastic job runs without MPI, so it takes no communicator or list of ranks");
  }
  Membership& membership = Membership::of_this_process();
  for (int attempt = 1;; ++attempt) {
    const Membership::Assignment assignment = membership.join(settings, config.check_interrupt);
    // Settings in the config override the environment, which still has the last generation's
    // values.
    Config own = config;
    own.settings.insert(assignment.settings.begin(), assignment.settings.end());
    Settings assigned = read_settings(own.settings);
    assigned.generation = assignment.generation;
    // The runtime keeps this callback for its later waits. There the engine checks the generation
    // itself, so the callback does so only during the rendezvous.
    const auto is_in_rendezvous = std::make_shared<bool>(true);
    const auto check = [&membership, is_in_rendezvous, generation = assigned.generation,
                        check_interrupt = config.check_interrupt] {
      if (check_interrupt) check_interrupt();
      if (*is_in_rendezvous) membership.check(generation);
    };
    try {
      membership.check(assigned.generation);
      std::shared_ptr<Coordinator> coordinator =
          start_coordinator(own, assigned, {after(rendezvous_timeout(assigned)), check});
      *is_in_rendezvous = false;
      has_been_member = true;
      return coordinator;
    } catch (const Error& error) {
      if (!is_worth_another_try(error)) throw;
      if (attempt == kMostFailedStarts) {
        fail(error.code(), "{} generations in a row did not start; the last time, {}", attempt,
             error.what());
      }
      membership.report(static_cast<int>(assigned.rank), error);
    }
  }
}

}  // namespace roundel
