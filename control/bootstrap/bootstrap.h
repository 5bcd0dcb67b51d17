#pragma once

#include <string>
#include <vector>

#include "base/errors.h"

namespace roundel {

/// The out-of-band channel over which ranks exchange addresses. It exists only during start-up.
class Bootstrap {
 public:
  Bootstrap() = default;
  Bootstrap(const Bootstrap&) = delete;
  Bootstrap& operator=(const Bootstrap&) = delete;
  virtual ~Bootstrap() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual bool uses_mpi() const { return false; }
  /// A simulated job may turn heartbeats off, since the sockets of a thousand ranks would not fit
  /// into one process. Its ranks then never learn that another has exited.
  virtual bool needs_heartbeats() const { return true; }
  /// Every rank's message, in rank order.
  virtual std::vector<std::string> allgather(const std::string& message) = 0;
};

}  // namespace roundel
