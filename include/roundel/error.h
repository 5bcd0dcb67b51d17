// The exception that Roundel throws, with its codes and causes.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>

#include "roundel/export.h"

namespace roundel {

enum class ErrorCode : std::uint8_t {
  invalid_argument = 1,  ///< This rank's call or setting is wrong.
  mismatch,              ///< Ranks disagree. All of them get the error and can continue.
  peer_lost,             ///< A rank that the operation needs has exited, died or failed.
  not_running,           ///< The runtime is shut down, or belongs to a parent process.
  unsupported,           ///< The request is valid, but Roundel cannot run it.
  out_of_memory,
  device,      ///< CUDA or NCCL failed.
  system,      ///< The operating system or MPI failed.
  stalled,     ///< Ranks wait for operations that cannot match, or past ROUNDEL_STALL_TIMEOUT.
  non_finite,  ///< A reduction has a NaN or an Inf. All members get the error and can continue.
  dismissed,   ///< This process has been removed from its elastic job, and should exit.
};

/// What happened to the rank that caused a `peer_lost` or `stalled` error.
struct Failure {
  enum class Kind : std::uint8_t {
    exited,       ///< It left cleanly, but was still needed.
    failed,       ///< It had an error of its own.
    died,         ///< Its process ended without an exit notice.
    frozen,       ///< Its heartbeats stopped.
    unreachable,  ///< No connection to it could be made.
    stalled,      ///< It detected a wait that cannot end, which may be another rank's fault.
    absent,       ///< It never reached the rendezvous.
  };

  Kind kind{};
  /// -1, empty and 0 where they are not known.
  int rank = -1;
  std::string host{};
  int pid = 0;
  /// Text for people, such as the rank's own error.
  std::string detail{};
};

class ROUNDEL_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message, std::shared_ptr<const Failure> failure = {})
      : std::runtime_error(message), code_(code), failure_(std::move(failure)) {}

  ErrorCode code() const noexcept { return code_; }
  /// Null unless a known rank caused the error.
  const std::shared_ptr<const Failure>& failure() const noexcept { return failure_; }

 private:
  ErrorCode code_;
  std::shared_ptr<const Failure> failure_;
};

}  // namespace roundel
