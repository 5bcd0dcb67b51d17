#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/errors.h"
#include "transports/fabric.h"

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
  virtual bool needs_watch() const { return true; }
  /// Every rank's message, in rank order.
  virtual std::vector<std::string> allgather(const std::string& message) = 0;
  /// Throws why this rank cannot have `open_fabric`, if it cannot.
  virtual void require_fabric() const { reject("this job was started without MPI"); }
  /// Streams through MPI, which outlive the bootstrap.
  virtual std::unique_ptr<Fabric> open_fabric() { return nullptr; }
};

}  // namespace roundel
