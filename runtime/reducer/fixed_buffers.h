#pragma once

#include <memory>
#include <vector>

#include "runtime/reducer/submitter.h"

namespace roundel {

/// The store of a program that has one buffer for each gradient.
///
/// A buffer holds one part at a time, so each reduction replaces the result of the one before.
class FixedBuffers final : public GradientStore {
 public:
  FixedBuffers(const Submitter& submitter, std::vector<Parameter> parameters, bool has_residuals,
               void* stream);

  void add_batch_weight(double items);
  double batch_weight() const { return reduced_weight_; }

  Tensor weights(int index) override;
  void* stream(int /*device*/) override { return stream_; }
  bool mark_ready(int index) override;
  void end_pass() override { is_pass_weighted_ = false; }
  void end_step() override;
  State state(int index) override;
  Weighting weighting() override { return weighting_; }
  Buffer take(int index, bool is_local) override;
  void give_back(int index, bool is_used) override;
  void end_reduction(const Outcome& outcome) override;
  void clear(bool with_reduced) override;
  void begin_copy(bool is_source) override;

 private:
  struct Entry {
    Parameter parameter;
    bool is_local = false;
    bool is_in_flight = false;
    bool is_withdrawn = false;
    bool is_reduced = false;
    /// Zeros that travel in place of the buffer, which may hold a result or a newer gradient.
    Buffer spare{};
    /// Their result, if the buffer's own gradient had yet to be sent.
    Buffer early_result{};
    std::shared_ptr<void> residual_memory{};
    ResidualBuffers residual{};
  };

  Entry& entry_of(int index) { return entries_[index + 1]; }
  Buffer allocate_zeros(const Tensor& like);
  void check_not_in_flight(const Entry& entry) const;
  void copy(void* to, const void* from, std::int64_t bytes, int device);

  const Submitter& submitter_;
  void* stream_;
  /// On the heap, since a bucket in flight may outlive this.
  std::shared_ptr<double> weight_ = std::make_shared<double>(0);
  double reduced_weight_ = 0;
  /// The first is the batch's weight.
  std::vector<Entry> entries_;
  bool is_pass_weighted_ = false;
  Weighting weighting_;
  /// What a GPU's zeros are copied from.
  std::byte* pinned_zeros_ = nullptr;
};

}  // namespace roundel
