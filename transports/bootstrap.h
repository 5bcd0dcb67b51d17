#pragma once

#include <memory>
#include <string>
#include <vector>

#include "transports/link.h"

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
  /// Every rank's message, in rank order.
  virtual std::vector<std::string> allgather(const std::string& message) = 0;
  /// Messaging that outlives the bootstrap. Throws the reason if there is none.
  virtual std::unique_ptr<Link> open_link() = 0;
};

}  // namespace roundel
