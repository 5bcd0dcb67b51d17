// The interface that a framework implements to use the `Reducer`. A program whose gradients have
// fixed buffers does not need it.
#pragma once

#include <memory>
#include <span>

#include "roundel/export.h"
#include "roundel/tensor.h"

namespace roundel {

/// Used in place of a parameter's index to mean the batch weight, a float64 that is reduced with
/// the buckets.
inline constexpr int kBatchWeight = -1;

/// One parameter's error feedback for `Compression::int8`: two arrays as in `Residual`. A reduction
/// writes `draft`, and the reducer swaps the two only once a step has used the gradient.
struct ResidualBuffers {
  Tensor settled{};
  Tensor draft{};
  /// The loss scale under which `settled` was written.
  double loss_scale = 1.0;
  /// Whether `draft` has been written in this step. The store resets it when the program clears the
  /// gradient.
  bool has_draft = false;
};

/// Holds one optimizer's gradients for the reducer, which calls it only inside the program's own
/// calls.
///
/// A gradient has up to three parts. The *local* part is what this rank has computed and not sent.
/// The part *in flight* is being reduced, from `take` until `give_back`. The *reduced* part is the
/// sum of earlier results, and is never sent again.
class ROUNDEL_API GradientStore {
 public:
  struct State {
    bool is_local = false;
    /// The number of sparse dimensions of the local part, or 0 if it is dense.
    int sparse_dims = 0;
    /// Whether the program has cleared the part in flight.
    bool is_withdrawn = false;
  };
  struct Buffer {
    Tensor gradient{};
    /// Keeps the memory alive until neither the CPU nor a GPU uses it.
    std::shared_ptr<void> owner{};
    ResidualBuffers* residual = nullptr;
  };
  struct Sparse {
    int index;
    int sparse_dims;

    auto operator<=>(const Sparse&) const = default;
  };
  /// Whether the gradients come from backward passes with a batch weight, without one, or both.
  struct Weighting {
    bool has_weighted = false;
    bool has_unweighted = false;
  };
  struct Outcome {
    bool is_weighted = false;
    bool has_joined_ranks = false;
    /// Whether all ranks ran the same passes. If not, the next step copies the gradients from one
    /// rank.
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

  /// Reports a bucket's parameters, in the order in which their gradients are computed. A framework
  /// can use fewer hooks by marking a whole bucket ready at once. If `is_only`, this is the
  /// optimizer's only bucket, and nothing starts before the pass ends.
  virtual void planned(std::span<const int> /*bucket*/, bool /*is_only*/) {}
  /// The backward pass has added to the local part. Returns whether that may be taken before the
  /// pass ends.
  virtual bool mark_ready(int index) = 0;
  virtual void end_pass() {}
  /// A step has used the gradients, or has been skipped.
  virtual void end_step() {}
  virtual State state(int index) = 0;
  virtual Weighting weighting() = 0;

  /// Returns memory to reduce in place: the local part if `is_local`, and otherwise zeros. For a
  /// sharded optimizer it must be contiguous.
  virtual Buffer take(int index, bool is_local) = 0;
  /// Adds the result to the reduced part if `is_used`, and otherwise drops it.
  virtual void give_back(int index, bool is_used) = 0;
  /// Reduces sparse local parts, with collectives of its own. All ranks get the same list.
  virtual void reduce_sparse(std::span<const Sparse> /*gradients*/) {}
  /// Called on all ranks before the batch weight is sent for the first time.
  virtual void begin_weighting() {}
  /// Called once `give_back` has returned every result of a reduction.
  virtual void end_reduction(const Outcome& /*outcome*/) {}

  /// Drops the local parts, and marks those in flight as withdrawn. With `with_reduced`, it drops
  /// the reduced parts too.
  virtual void clear(bool with_reduced) = 0;
  /// Starts copying one rank's gradients to all. Until `end_reduction`, the source treats its
  /// reduced parts as local, while the other ranks drop theirs and contribute zeros. The reduction
  /// is a plain sum, so every rank ends up with the source's values.
  virtual void begin_copy(bool is_source) = 0;
};

}  // namespace roundel
