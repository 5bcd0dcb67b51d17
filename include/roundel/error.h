#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "roundel/export.h"

namespace roundel {

enum class ErrorCode : std::uint8_t {
  invalid_argument = 1,  ///< This rank's call or setting is wrong.
  mismatch,              ///< Ranks disagree. All of them get the error and can go on.
  peer_lost,             ///< A rank that the operation needs has exited, died or failed.
  not_running,           ///< The runtime is shut down, or belongs to a parent process.
  unsupported,           ///< The request is well formed, but cannot be served.
  out_of_memory,
  device,      ///< CUDA or NCCL failed.
  system,      ///< The operating system or MPI failed.
  stalled,     ///< Ranks wait for operations that cannot match, or past ROUNDEL_STALL_TIMEOUT.
  non_finite,  ///< A reduction met a NaN or an Inf. All members get the error and can go on.
  dismissed,   ///< This process is no member of its elastic job any more, and should exit.
};

class ROUNDEL_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace roundel
