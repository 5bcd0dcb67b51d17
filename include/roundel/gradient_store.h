// What a framework implements to run on the `Reducer`. A program whose gradients have fixed
// buffers does not need it.
#pragma once

#include <memory>
#include <span>

#include "roundel/export.h"
#include "roundel/tensor.h"

namespace roundel {

/// In place of a parameter's index: the batch's weight, a float64 that is reduced with the buckets.
inline constexpr int kBatchWeight = -1;

/// One parameter's error feedback for `Compression::int8`: two arrays as in `Residual`. A reduction
/// writes `draft`, and the reducer swaps the two only once a step has used the gradient.
struct ResidualBuffers {
  Tensor settled{};
  Tensor draft{};
  /// The loss scale under which `settled` was written.
  double loss_scale = 1.0;
  /// The store resets it when the program clears the gradient.
  bool has_draft = false;
};

/// Holds one optimizer's gradients for the reducer, which calls it from the program's own calls.
///
/// A gradient has up to three parts. The *local* part is what this rank has computed and not sent.
/// The part *in flight* is between `take` and `give_back`. The *reduced* part is the sum of earlier
/// results, and is never sent again.
class ROUNDEL_API GradientStore {
 public:
  struct State {
    bool is_local = false;
    /// The local part's sparse dimensions, or 0 if it is dense.
    int sparse_dims = 0;
    /// Whether the program has cleared the part in flight.
    bool is_withdrawn = false;
  };
  struct Buffer {
    Tensor gradient{};
    /// Held until nothing, a GPU included, uses the memory.
    std::shared_ptr<void> owner{};
    ResidualBuffers* residual = nullptr;
  };
  struct Sparse {
    int index;
    int sparse_dims;

    auto operator<=>(const Sparse&) const = default;
  };
  /// Which kinds of backward pass the gradients hold.
  struct Weighting {
    bool has_weighted = false;
    bool has_unweighted = false;
  };
  struct Outcome {
    bool is_weighted = false;
    bool has_joined_ranks = false;
    /// If not, the next step copies the gradients from one rank.
    bool are_ranks_in_step = true;
  };

  GradientStore() = default;
  GradientStore(const GradientStore&) = delete;
  GradientStore& operator=(const GradientStore&) = delete;
  virtual ~GradientStore() = default;

  /// The parameter's values, which are compared between ranks unless `data` is null.
  virtual Tensor weights(int index) = 0;
  /// The `cudaStream_t` on which the program uses that GPU's tensors.
  virtual void* stream(int device) = 0;

  /// Gives a bucket's parameters, in the order of their gradients. If it `is_only`, nothing starts
  /// before the pass ends. A framework can save hooks by marking a whole bucket ready at once.
  virtual void planned(std::span<const int> /*bucket*/, bool /*is_only*/) {}
  /// The backward pass has added to the local part. Returns whether that may be taken before the
  /// pass ends.
  virtual bool mark_ready(int index) = 0;
  virtual void end_pass() {}
  /// A step has used the gradients, or has been skipped.
  virtual void end_step() {}
  virtual State state(int index) = 0;
  virtual Weighting weighting() = 0;

  /// Memory to reduce in place: the local part if `is_local`, and otherwise zeros. For a sharded
  /// optimizer it must be contiguous.
  virtual Buffer take(int index, bool is_local) = 0;
  /// Adds the result to the reduced part if `is_used`, and otherwise drops it.
  virtual void give_back(int index, bool is_used) = 0;
  /// Reduces sparse local parts, with collectives of its own. All ranks get the same list.
  virtual void reduce_sparse(std::span<const Sparse> /*gradients*/) {}
  /// The batch's weight is about to be sent for the first time. All ranks are here.
  virtual void begin_weighting() {}
  /// Every result of a reduction has been given back.
  virtual void end_reduction(const Outcome& /*outcome*/) {}

  /// Drops the local parts and withdraws those in flight. Drops the reduced parts too if asked.
  virtual void clear(bool with_reduced) = 0;
  /// Until `end_reduction`, the source offers its reduced parts in place of the local ones, and the
  /// other ranks drop theirs and offer nothing. The reduction is a plain sum, and so a copy.
  virtual void begin_copy(bool is_source) = 0;
};

}  // namespace roundel
