// Tracks launched GPU work until it completes, and detects faults and stalls.
//
// The stream writes each batch's number to pinned memory when the batch begins and when it ends.
// These *marks* show which batch was running when the device faulted or stalled.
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
  /// The number of operands if the NaN check is on, and otherwise 0.
  std::size_t checked_operands = 0;
  /// Called once: with null when the device has finished, or with what went wrong.
  std::function<void(const Error*)> on_complete{};
  /// They stay open, and are polled for errors, until the work completes.
  std::vector<std::shared_ptr<NcclCommunicator>> communicators{};

  std::uint64_t number = 0;
  Event done{};
  /// The NaN check's flags, in pinned memory: one for each operand's input, then one for each
  /// result.
  fusion::Flags* non_finite = nullptr;
};

class WorkTracker {
 public:
  WorkTracker(Device& device, const Settings& settings, const Log& log, int rank);

  /// Call `begin` after making the stream wait for the inputs, and `end` after the last kernel.
  Work& begin(Work work);
  void end(Work& work);

  bool busy() const { return !pending_.empty(); }
  /// Whether any work is only partly enqueued, or still awaits its NaN check.
  bool is_mid_launch() const;
  bool has_completed(std::uint64_t number) const {
    return !busy() || pending_.front().number > number;
  }
  /// Completes the work that the device has finished. Returns whether there was any.
  bool poll();
  /// Throws if the device has faulted, saying when. `next` names the work about to be launched.
  void check_health(const std::string& next) const;
  /// Throws if the oldest pending work cannot finish, or has stalled for too long.
  void check_pending();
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
  std::deque<Work> pending_;
  std::uint64_t launched_ = 0;
  std::string last_completed_;
  Clock::time_point last_progress_;
  bool warned_ = false;
};

}  // namespace roundel
