#pragma once

#include <memory>
#include <span>

#include "collectives/cuda/group.h"
#include "runtime/guard.h"
#include "runtime/planner.h"

namespace roundel {

/// Fuses and runs the operations that a process set has found ready.
class Executor {
 public:
  Executor(const Context& context, Group& group, Guard& guard)
      : context_(context), group_(group), guard_(guard), planner_(context, group) {}

  /// Clears each match's `local` as it hands that operation on, so an abort can tell what is left.
  Task<> run(std::span<Match> ready);

 private:
  std::size_t batch_size(std::span<const Match> ready) const;
  Task<std::vector<std::string>> share_row_counts(const Match& match);
  Task<> run_on_gpu(std::span<Match> batch, std::span<const Plan> plans, Findings* findings);
  void warn_unless_quantized(std::span<const Plan> plans);
  /// Moves the batch's local operations into `taken_`.
  std::span<Operation* const> take(std::span<Match> batch);

  const Context& context_;
  Group& group_;
  Guard& guard_;
  Planner planner_;
  std::unique_ptr<GpuGroup> gpu_group_;
  bool has_warned_of_int8_ = false;
  std::vector<Operation*> taken_;
};

}  // namespace roundel
