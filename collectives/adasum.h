// Adaptive summation. Two tensors a and b combine to
//
//     (1 - a.b / 2|a|^2) a + (1 - a.b / 2|b|^2) b,
//
// and more combine pairwise, up a tree in which any run of members is cut in halves.
#pragma once

#include <array>
#include <vector>

#include "base/task.h"
#include "collectives/communicator.h"
#include "collectives/hierarchical/tree.h"
#include "collectives/plan.h"

namespace roundel {

/// Every node of the tree is a weighted sum of the inputs below it, so only weights are kept, and
/// no tensor but the result is ever stored or rounded.
///
/// Each member owns a share of every tensor, and in a pass sees all inputs of its shares. One pass
/// for each level of the tree measures that level's products, which correct the weights. The last
/// pass forms the result. Shares follow from a tensor's size alone, so fusion changes no bit.
class Adasum {
 public:
  /// `whole` is an allreduce. Its factors are applied only if it `scales`.
  Adasum(Communicator& comm, const Plan& whole, bool scales = true);

  /// The inputs and the results, with a sequence for each member's shares.
  const Plan& shares() const { return shares_; }
  bool is_done() const { return is_done_; }
  bool is_in_last_pass() const { return levels_.empty(); }

  /// Takes the current pass over `part`: the shares, or a copy of their positions from `offset`.
  Task<> pass_over(const Plan& part, std::int64_t offset);
  Task<> end_pass();

 private:
  struct Products {
    double lower_squared;
    double upper_squared;
    double dot;
  };
  /// Scalars of one tensor that are worked on together, in the first cache.
  static constexpr std::int64_t kBlock = 512;
  using Block = std::array<double, kBlock>;

  /// `place` is a block of this member's shares, whose inputs are in `sources_`.
  void measure(const Stretch& place, std::uint32_t tensor);
  void combine(const Stretch& place, std::uint32_t tensor, std::byte* result);
  void weighted_sum(HostRun members, std::uint32_t tensor, std::int64_t count, Block& total) const;
  void correct_weights();

  Communicator& comm_;
  Plan shares_;
  /// The nodes that have yet to be measured, from the root down.
  std::vector<std::vector<HostRun>> levels_;
  /// By tensor, and then by member.
  std::vector<std::vector<double>> weights_;
  /// By tensor, and then by node of the current level.
  std::vector<Products> products_;
  /// By member, and null for one that has joined.
  std::vector<const std::byte*> sources_;
  bool is_done_ = false;
};

Task<> allreduce_adasum(Communicator& comm, const Plan& plan);

}  // namespace roundel
