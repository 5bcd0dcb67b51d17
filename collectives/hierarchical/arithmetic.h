#pragma once

#include <vector>

#include "collectives/hierarchical/host_map.h"
#include "collectives/hierarchical/tree.h"
#include "collectives/plan.h"

namespace roundel {

/// How a reduction is divided between its two levels, so that every algorithm gives the same bits.
///
/// A host reduces its members in rank order and rounds that partial result to the wire type. The
/// partials are combined up the tree of hosts, 16-bit floats in float32, then scaled and rounded.
class HostArithmetic {
 public:
  HostArithmetic(const HostMap& hosts, const Plan& plan);

  /// Whether this scheme can do it at all. An integer average is exact, and a partial could wrap.
  static bool suits(DType scalar, ReduceOp op);

  /// Within this host.
  const Reduction& local_reduction() const { return within_; }
  const std::vector<int>& absent_seats() const { return absent_seats_; }
  /// Whether this host's partial is simply its one member's input.
  bool has_nothing_to_reduce() const { return passes_input_on(hosts_.host()); }
  /// The same for any host.
  bool passes_input_on(int host) const;
  /// Whether any of the hosts has a member that has not joined.
  bool contributes(HostRun hosts) const;
  bool contributes(int host) const { return contributes_[host]; }

  /// The steps up the tree work on totals, which may be wider than the wire type.
  std::int64_t total_bytes(std::int64_t count) const;
  void to_total(const std::byte* partial, std::int64_t count, std::byte* total) const;
  void combine(const std::byte* lower, const std::byte* upper, std::int64_t count,
               std::byte* total) const;
  /// `total` is used up. Unless it is null, `copy` gets the result too.
  void to_result(std::byte* total, std::int64_t count, std::byte* result, std::byte* copy) const;

  /// All of those steps at once. `partials` is by host, with a null for each that has none.
  void reduce_partials(Sources partials, std::int64_t count, std::byte* result, std::byte* copy);

 private:
  /// The total of a run of hosts, or null. It may use the blocks from `depth` on.
  const std::byte* fold(Sources partials, HostRun run, std::int64_t first, std::int64_t count,
                        int depth);

  const HostMap& hosts_;
  DType wire_;
  DType total_;
  Reduction within_;
  Reduction between_;
  std::vector<int> absent_seats_;
  std::vector<bool> contributes_;
  std::vector<const std::byte*> present_;
  std::vector<std::byte> blocks_;
};

}  // namespace roundel
