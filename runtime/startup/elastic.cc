#include "runtime/startup/elastic.h"

#include <algorithm>
#include <atomic>

#include "base/errors.h"
#include "control/agent/membership.h"
#include "runtime/startup/settings.h"

namespace roundel {
namespace {

constexpr int kMostFalseStarts = 10;
/// All members are waiting when they get their seats, so meeting takes them only a moment.
constexpr Seconds kLeastTimeToMeet{10};

/// Such a worker may hold the job's state, and its own set-up is known to work.
std::atomic<bool> is_veteran = false;

Seconds time_to_meet(const Settings& settings) {
  if (settings.peer_timeout == Seconds(0)) return settings.start_timeout;
  return std::min(settings.start_timeout, std::max(settings.peer_timeout, kLeastTimeToMeet));
}

/// A newcomer that cannot start fails the meeting for all, and is the one that must give up.
bool is_worth_another_try(const Error& error) {
  return is_veteran || error.code() == ErrorCode::peer_lost || error.code() == ErrorCode::system;
}

}  // namespace

std::shared_ptr<Coordinator> join_next_generation(const Config& config, const Settings& settings,
                                                  const Convene& meet) {
  if (config.mpi_comm != nullptr || !config.mpi_ranks.empty()) {
    reject("an elastic job runs without MPI, so it takes no communicator or list of ranks");
  }
  Membership& membership = Membership::of_this_process();
  for (int attempt = 1;; ++attempt) {
    const Membership::Ticket ticket = membership.seek(settings, config.check_interrupt);
    // As part of the config, the seat also beats the variables that the last one has left.
    Config own = config;
    own.settings.insert(ticket.settings.begin(), ticket.settings.end());
    Settings seated = read_settings(own.settings);
    seated.generation = ticket.generation;
    // The runtime keeps this function for its later waits, which the engine ends in good order.
    const auto is_meeting = std::make_shared<bool>(true);
    const auto check = [&membership, is_meeting, generation = seated.generation,
                        check_interrupt = config.check_interrupt] {
      if (check_interrupt) check_interrupt();
      if (*is_meeting) membership.check(generation);
    };
    try {
      membership.check(seated.generation);
      std::shared_ptr<Coordinator> coordinator =
          meet(own, seated, {after(time_to_meet(seated)), check});
      *is_meeting = false;
      is_veteran = true;
      return coordinator;
    } catch (const Error& error) {
      if (!is_worth_another_try(error)) throw;
      if (attempt == kMostFalseStarts) {
        fail(error.code(), "{} generations in a row did not start; the last time, {}", attempt,
             error.what());
      }
      membership.report(static_cast<int>(seated.rank), error);
    }
  }
}

}  // namespace roundel
