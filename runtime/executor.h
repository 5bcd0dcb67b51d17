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
  Executor(const Context& context, Group& group)
      : context_(context),
        group_(group),
        forum_(group.forum()),
        planner_(context, group),
        guard_(context, group) {}

  /// Clears each match's `local` as it hands that operation on, so an abort can tell what is left.
  Task<> run(std::span<Match> ready);

  /// Whether an operation is small and simple enough to ride with its announcement.
  bool can_piggyback(const Operation& operation) const;
  /// Completes an allreduce whose inputs came with the step that has just arrived, and across
  /// hosts gave `result`. It declines if that is not finite and the guard must find out why.
  bool run_piggybacked(Match& match, std::span<const std::byte> result);
  /// The same for one that needs no plan either: it has a contiguous output, and no hooks or
  /// check for NaN and Inf.
  bool can_take_shortcut(const Operation& operation) const;
  void finish_shortcut(const Operation& operation);

 private:
  std::size_t batch_size(std::span<const Match> ready) const;
  Task<> run_on_gpu(std::span<Match> batch, std::span<const Plan> plans, Findings* findings);
  /// Moves the batch's local operations into `taken_`.
  std::span<Operation* const> take(std::span<Match> batch);

  const Context& context_;
  Group& group_;
  Forum& forum_;
  Planner planner_;
  Guard guard_;
  std::unique_ptr<GpuGroup> gpu_group_;
  std::vector<Operation*> taken_;
  std::vector<const std::byte*> sources_ = std::vector<const std::byte*>(group_.local().size());
};

}  // namespace roundel
