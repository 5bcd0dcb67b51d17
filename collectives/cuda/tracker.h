#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/log.h"
#include "base/settings/settings.h"
#include "collectives/cuda/device.h"
#include "collectives/cuda/nccl_communicator.h"

namespace roundel {

/// A batch of collectives, from its launch until the device has run it.
struct Work {
  std::string label;
  /// How many operands it has, if they are checked for being finite.
  std::size_t checked_operands = 0;
  /// Called once: with null when the device has finished, or with what went wrong.
  std::function<void(const Error*)> landed{};
  /// They stay open, and are watched for errors, until the work is done.
  std::vector<std::shared_ptr<NcclCommunicator>> communicators{};

  std::uint64_t number = 0;
  Event done{};
  /// Pinned flags: for each operand's input, and then for each result.
  fusion::Flags* non_finite = nullptr;
};

/// Follows launched work on the device. The stream writes each batch's number to pinned memory as
/// it begins and as it ends, which shows whose kernel faulted or stands still.
class Tracker {
 public:
  Tracker(Device& device, const Settings& settings, const Log& log, int rank);

  /// Call these after the stream waits for the inputs, and after the last kernel.
  Work& begin(Work flight);
  void end(Work& flight);

  bool busy() const { return !flights_.empty(); }
  /// Whether a team is still busy with a flight: with launching it, or with awaiting its flags.
  bool is_mid_launch() const;
  bool has_landed(std::uint64_t number) const {
    return !busy() || flights_.front().number > number;
  }
  /// Lands what has finished, and says whether anything did.
  bool poll();
  /// Throws if the device has faulted, and says when it did. `next` was about to be launched.
  void check_health(const std::string& next) const;
  /// Throws if the oldest flight cannot finish, or has stood still for too long.
  void check_flights();
  void fail_all(const Error& error);

 private:
  struct Marks {
    std::uint64_t begun;
    std::uint64_t ended;
  };

  Error explain(const Error& fault, const std::string& next) const;
  void watch_for_stall();
  fusion::Flags* claim_flags(std::size_t count);

  Device& device_;
  const Settings& settings_;
  const Log& log_;
  int rank_;
  Marks* marks_;
  Event probe_;
  fusion::Flags* flags_ = nullptr;
  std::size_t next_flag_ = 0;
  std::deque<Work> flights_;
  std::uint64_t launched_ = 0;
  std::string last_fine_;
  Clock::time_point last_movement_;
  bool warned_ = false;
};

}  // namespace roundel
