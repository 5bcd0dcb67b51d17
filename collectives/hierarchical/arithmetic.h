// The arithmetic that all reductions across hosts share, so that they all give the same bits.
//
// A host reduces its members in rank order, and rounds that partial to the wire type. Partials are
// then combined up the tree of hosts (tree.h), in float32 if they are 16-bit floats. The total is
// scaled and rounded last.
#pragma once

#include <vector>

#include "collectives/hierarchical/host_map.h"
#include "collectives/hierarchical/tree.h"
#include "collectives/plan.h"

namespace roundel {

/// Splits one plan's reduction into those two levels.
class HostArithmetic {
 public:
  HostArithmetic(const HostMap& hosts, const Plan& plan);

  /// False for an integer average, which must be exact, while a partial could wrap around.
  static bool supports(DType scalar, ReduceOp op);

  /// The reduction to apply within this host.
  const Reduction& local_reduction() const { return local_; }
  const std::vector<int>& absent_local_ranks() const { return absent_local_ranks_; }
  /// Whether this host's partial is simply the input of its only member.
  bool has_nothing_to_reduce() const { return partial_is_input(hosts_.host()); }
  /// The same for any host.
  bool partial_is_input(int host) const;
  /// Whether any of the hosts has a member that has not called join().
  bool contributes(HostRange hosts) const;
  bool contributes(int host) const { return contributes_[host]; }

  /// These four work on totals, whose type may be wider than the wire type.
  std::int64_t total_bytes(std::int64_t count) const;
  void to_total(const std::byte* partial, std::int64_t count, std::byte* total) const;
  void combine(const std::byte* lower, const std::byte* upper, std::int64_t count,
               std::byte* total) const;
  /// Scales and rounds. It may overwrite `total`. Unless it is null, `copy` gets the result too.
  void to_result(std::byte* total, std::int64_t count, std::byte* result, std::byte* copy) const;

  /// The whole reduction in one call. `partials` is indexed by host, with null where there is none.
  void reduce_partials(Sources partials, std::int64_t count, std::byte* result, std::byte* copy);

 private:
  /// The total of a range of hosts, or null if none contributes. It uses `blocks_` from `depth` on.
  const std::byte* fold(Sources partials, HostRange range, std::int64_t first, std::int64_t count,
                        int depth);

  const HostMap& hosts_;
  DType wire_;
  DType total_;
  Reduction local_;
  Reduction cross_;
  std::vector<int> absent_local_ranks_;
  std::vector<bool> contributes_;
  std::vector<const std::byte*> present_;
  std::vector<std::byte> blocks_;
};

}  // namespace roundel
