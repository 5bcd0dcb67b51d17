// Adasum (adaptive summation). Two tensors a and b combine to
//
//     (1 - a.b / 2|a|^2) a + (1 - a.b / 2|b|^2) b,
//
// and more than two combine pairwise, up the binary tree of hierarchical/tree.h.
//
// Every node of that tree is a weighted sum of the inputs below it. So only the weights are kept,
// and no tensor but the result is ever stored or rounded.
//
// Each member owns a *share* of every tensor. In a *pass*, it receives all members' inputs for its
// shares. There is one pass for each level of the tree, which computes that level's dot products
// and updates the weights. A last pass computes the result. Shares depend only on a tensor's size,
// so fusion changes no bit of the result.
#pragma once

#include <array>
#include <vector>

#include "base/task.h"
#include "collectives/communicator.h"
#include "collectives/hierarchical/tree.h"
#include "collectives/plan.h"

namespace roundel {

/// One Adasum allreduce, a pass at a time, so that the GPU path can stage each pass in chunks.
class Adasum {
 public:
  /// `whole` is an allreduce. Its prescale and postscale are applied only if `scales` is true.
  Adasum(Communicator& comm, const Plan& whole, bool scales = true);

  /// The inputs and the results, with a sequence for each member's shares.
  const Plan& shares() const { return shares_; }
  bool is_done() const { return is_done_; }
  bool is_in_last_pass() const { return levels_.empty(); }

  /// Runs the current pass on `part`, which is `shares()` or a copy of it from position `offset`
  /// on.
  Task<> pass_over(const Plan& part, std::int64_t offset);
  Task<> end_pass();

 private:
  struct Products {
    double lower_squared;
    double upper_squared;
    double dot;
  };
  /// How many scalars of a tensor are processed at a time, so that they stay in the L1 cache.
  static constexpr std::int64_t kBlock = 512;
  using Block = std::array<double, kBlock>;

  /// `positions` is a block of this member's shares. `sources_` points to the inputs for it.
  void measure(const SequenceRange& positions, std::uint32_t tensor);
  void combine(const SequenceRange& positions, std::uint32_t tensor, std::byte* result);
  void weighted_sum(HostRange members, std::uint32_t tensor, std::int64_t count,
                    Block& total) const;
  void correct_weights();

  Communicator& comm_;
  Plan shares_;
  /// The levels whose dot products are still to be computed, from the root down.
  std::vector<std::vector<HostRange>> levels_;
  /// By tensor, and then by member.
  std::vector<std::vector<double>> weights_;
  /// By tensor, and then by node of the current level.
  std::vector<Products> products_;
  /// By member. Null for a member that has called join().
  std::vector<const std::byte*> sources_;
  bool is_done_ = false;
};

Task<> allreduce_adasum(Communicator& comm, const Plan& plan);

}  // namespace roundel
