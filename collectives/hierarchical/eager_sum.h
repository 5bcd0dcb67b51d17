#pragma once

#include <string>
#include <string_view>

#include "collectives/hierarchical/arithmetic.h"

namespace roundel {

/// The arithmetic of a small allreduce that goes up the tree of hosts with its announcement.
class EagerSum {
 public:
  EagerSum(const HostMap& hosts, DType scalar, const Reduction& reduction, std::int64_t bytes);

  /// From the inputs that end the messages which have just arrived on this host.
  std::string of_host(const Channel& local) const;
  std::string combine(std::string_view lower, std::string_view upper) const;
  std::string result(std::string total) const;

 private:
  void check_length(std::string_view total) const;

  DType scalar_;
  std::int64_t bytes_;
  std::int64_t count_;
  HostArithmetic arithmetic_;
};

}  // namespace roundel
