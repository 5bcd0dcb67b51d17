#pragma once

#include <memory>
#include <span>

#include "collectives/cuda/gpu_communicator.h"
#include "runtime/execution/nan_check.h"
#include "runtime/execution/planner.h"

namespace roundel {

/// Fuses and runs the operations that a process set has found ready.
class Executor {
 public:
  Executor(const Context& context, Communicator& comm, NanCheck& nan_check)
      : context_(context), comm_(comm), nan_check_(nan_check), planner_(context, comm) {}

  /// Clears each match's `local` when it hands that operation on, so that an abort can tell which
  /// are left.
  Task<> run(std::span<Match> ready);
  /// How many operations the current `run` has finished or launched. 0 between runs.
  std::size_t operations_run() const { return operations_run_; }

 private:
  std::size_t batch_size(std::span<const Match> ready) const;
  /// Returns the match's refusal, with the labels that its members gave it.
  Task<std::string> explain_refusal(const Match& match);
  Task<std::vector<std::string>> share_row_counts(const Match& match);
  Task<> run_on_gpu(std::span<Match> batch, std::span<const Plan> plans, NanReport* nan_report);
  void warn_unless_quantized(std::span<const Plan> plans);
  /// Moves the batch's local operations into `taken_`.
  std::span<Operation* const> take(std::span<Match> batch);

  const Context& context_;
  Communicator& comm_;
  NanCheck& nan_check_;
  Planner planner_;
  std::unique_ptr<GpuCommunicator> gpu_comm_;
  bool has_warned_of_int8_ = false;
  std::size_t operations_run_ = 0;
  std::vector<Operation*> taken_;
};

}  // namespace roundel
