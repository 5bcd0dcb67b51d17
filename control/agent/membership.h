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

/// A worker's place in an elastic job, which is a series of generations.
///
/// The launcher alone decides who is in each, so two groups can never both go on. It speaks in
/// packets of a header line and free text:
///
///     worker    seek WORKER LAST_GENERATION | synced WORKER COMMITS | a report, as in
///     `AgentClient` launcher  seat GENERATION | void GENERATION | change GENERATION KIND |
///     dismissed | wait
class Membership {
 public:
  struct Ticket {
    int generation;
    /// The settings of an ordinary launch without MPI.
    std::map<std::string, std::string> settings;
  };

  /// The worker is the process, and outlasts the runtime of each generation.
  static Membership& of_this_process();

  /// Waits for a place in the next generation. Throws `dismissed` if there will be none.
  Ticket seek(const Settings& settings, const std::function<void()>& check_interrupt);
  /// Tells the launcher why a generation did not start.
  void report(int rank, const Error& error);
  void confirm_state(std::int64_t commits);
  /// Those of the last seat that are no settings.
  std::map<std::string, std::string> foreign_variables();

  /// Throws `peer_lost` if the generation is over. Otherwise returns what the next one will bring.
  HostChange check(int generation);

 private:
  Membership() = default;

  void say(const std::string& packet);
  /// Takes in all that has come, without waiting. Returns whether there was anything.
  bool listen();
  void hear(std::string_view packet);

  std::mutex mutex_;
  int fork_generation_ = fork_generation();
  Socket socket_;
  std::int64_t worker_ = -1;
  int generation_ = -1;
  std::map<std::string, std::string> foreign_variables_;
  /// The seat in that generation, until `seek` has taken it.
  std::optional<Ticket> ticket_;
  HostChange change_ = HostChange::none;
  /// Why that generation is over, and why this worker is out for good.
  std::optional<std::string> voided_;
  std::optional<std::string> dismissal_;
};

}  // namespace roundel
