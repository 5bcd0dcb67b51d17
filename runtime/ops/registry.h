#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "runtime/diagnostics/diagnostics.h"
#include "runtime/ops/name_table.h"

namespace roundel {

/// Owns the operations in flight, and their names. The rest of the runtime refers to them by plain
/// pointer, so that only `collect`, on a thread of the program, can destroy a framework's objects.
class Registry {
 public:
  /// `changed` is called after operations have moved to another stage.
  Registry(Diagnostics& diagnostics, std::function<void()> changed)
      : diagnostics_(diagnostics), changed_(std::move(changed)) {}

  /// Returns false if the name is in flight.
  bool claim_name(Operation& operation);
  void admit(const std::shared_ptr<Operation>& operation, SetLog& set, bool will_wait);
  void mark_launched(std::span<Operation* const> operations);
  /// Ends them, with `error` unless it is null or they have their own. They may be gone afterwards.
  void finish(std::span<Operation* const> operations, const Error* error);
  /// Frees the names of operations that are complete, and lets go of those that are finished.
  /// Names are freed no sooner, so that using one twice is an error however fast the first use is.
  void collect();

  /// From now on, holds finished CUDA operations until the end: kernels may still write to them.
  void keep_gpu_tensors() { keeps_gpu_tensors_ = true; }

  bool is_empty() const { return unfinished_ == 0 && !has_garbage_; }
  /// Operations that have not finished, on the device too.
  int unfinished() const { return unfinished_; }

 private:
  Diagnostics& diagnostics_;
  std::function<void()> changed_;
  std::mutex mutex_;
  NameTable names_;
  std::vector<Operation*> completed_names_;
  std::vector<std::shared_ptr<Operation>> finished_;
  std::vector<std::shared_ptr<Operation>> kept_;
  std::atomic<bool> keeps_gpu_tensors_ = false;
  std::atomic<bool> has_garbage_ = false;
  std::atomic<int> unfinished_ = 0;
};

}  // namespace roundel
