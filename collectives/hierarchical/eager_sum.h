// The arithmetic of an eager allreduce across hosts, whose input is reduced up the tree of hosts
// along with its announcement. It gives the same bits as the other algorithms.
#pragma once

#include <string>
#include <string_view>

#include "collectives/hierarchical/arithmetic.h"

namespace roundel {

/// Totals are strings, because they travel inside the negotiation's messages.
class EagerSum {
 public:
  EagerSum(const HostMap& hosts, DType scalar, const Reduction& reduction, std::int64_t bytes);

  /// This host's total. Each input is at the end of the message that has just arrived on `local`.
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
