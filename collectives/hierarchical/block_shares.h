#pragma once

#include <vector>

#include "collectives/plan.h"

namespace roundel {

/// Deals the blocks of an allreduce's tensors to their owners: `rails` members on each host.
///
/// Each tensor is dealt by itself, in even runs: of B blocks, block b goes to owner
/// b * owners / B, who sits at host `owner / rails` in seat `owner % rails`. So neither a block nor
/// the rank that keeps its residual depends on what the tensor is fused with.
class BlockShares {
 public:
  /// One owner's runs of all tensors. Each starts at a multiple of the block size.
  struct Share {
    /// For a position in one of the pieces of `inputs`.
    Feedback feedback_at(const Piece& piece, std::int64_t position) const {
      return feedback[&piece - inputs.pieces().data()].from(position - piece.start);
    }

    Sequence inputs;
    Sequence outputs;
    std::vector<Feedback> feedback;
  };

  BlockShares(const Plan& plan, int hosts, int rails);

  const Share& of(int host, int seat) const { return shares_[(host * rails_) + seat]; }
  /// In positions, a multiple of the block size.
  std::int64_t longest() const { return longest_; }

 private:
  int rails_;
  std::vector<Share> shares_;
  std::int64_t longest_ = 0;
};

}  // namespace roundel
