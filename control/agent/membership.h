#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/net/socket.h"
#include "base/process.h"
#include "base/settings/settings.h"
#include "roundel/runtime.h"

namespace roundel {

/// A worker's membership in an elastic job, which runs as a series of generations.
///
/// Only the launcher decides who is in a generation, so a job can never split into two groups that
/// both continue. Each packet is a header line followed by free text. A worker sends:
///
///     join WORKER LAST_GENERATION   asks for a rank in the next generation
///     synced WORKER COMMITS         its state is synchronized
///     lost ...                      an error, as in `AgentClient`
///
/// The launcher sends:
///
///     assign GENERATION             assigns a rank; the text holds NAME=VALUE lines
///     abort GENERATION              that generation has ended
///     change GENERATION KIND        hosts were added or removed
///     dismissed                     the worker is removed from the job
///     wait                          a keep-alive while the worker waits for a rank
class Membership {
 public:
  struct Assignment {
    int generation;
    /// The rank, size and rendezvous address, as settings for an ordinary launch without MPI.
    std::map<std::string, std::string> settings;
  };

  /// There is one for each process, since a worker outlives the runtime of each generation.
  static Membership& of_this_process();

  /// Waits for a rank in the next generation. Throws `dismissed` if this worker will not get one.
  Assignment join(const Settings& settings, const std::function<void()>& check_interrupt);
  /// Tells the launcher why a generation did not start.
  void report(int rank, const Error& error);
  void confirm_state(std::int64_t commits);
  /// The variables of the last assignment that are not ROUNDEL_* settings.
  std::map<std::string, std::string> other_variables();

  /// Throws `peer_lost` if the generation has ended. Otherwise returns the pending change of hosts.
  HostChange check(int generation);

 private:
  Membership() = default;

  void send(const std::string& packet);
  /// Handles all pending packets without blocking, and returns whether there were any.
  bool receive_pending();
  void handle_packet(std::string_view packet);

  std::mutex mutex_;
  int fork_generation_ = fork_generation();
  Socket socket_;
  std::int64_t worker_ = -1;
  int generation_ = -1;
  std::map<std::string, std::string> other_variables_;
  /// The assignment for `generation_`, until `join` takes it.
  std::optional<Assignment> assignment_;
  HostChange change_ = HostChange::none;
  /// Why `generation_` has ended, and why this worker was removed from the job.
  std::optional<std::string> end_reason_;
  std::optional<std::string> dismissal_reason_;
};

}  // namespace roundel
