#pragma once

#include <string>
#include <vector>

#include "base/errors.h"

namespace roundel {

/// How ranks find each other. It lasts only through start-up.
class Bootstrap {
 public:
  Bootstrap() = default;
  Bootstrap(const Bootstrap&) = delete;
  Bootstrap& operator=(const Bootstrap&) = delete;
  virtual ~Bootstrap() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual bool uses_mpi() const { return false; }
  /// A simulated job may go without the watch, whose sockets for a thousand ranks would not fit
  /// into one process. Its ranks then never learn that another has left.
  virtual bool needs_heartbeats() const { return true; }
  /// Every rank's message, in rank order.
  virtual std::vector<std::string> allgather(const std::string& message) = 0;
};

}  // namespace roundel
