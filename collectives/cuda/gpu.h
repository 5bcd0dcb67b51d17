// A rank's GPU state, which all its process sets share: the device, the launched work and the NCCL
// communicators.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "base/log.h"
#include "base/settings/settings.h"
#include "collectives/cuda/device.h"
#include "collectives/cuda/launch_order.h"
#include "collectives/cuda/nccl_communicator.h"
#include "collectives/cuda/work_tracker.h"
#include "control/topology/topology.h"

namespace roundel {

/// It loads nothing until the first CUDA tensor. Any thread may call `open` and `inputs_ready`. The
/// rest is for the thread that makes progress on operations.
class Gpu {
 public:
  /// A null `driver` means the CUDA module.
  Gpu(GpuDriver* driver, const Settings& settings, const Topology& topology, const Log& log)
      : driver_(driver), settings_(settings), topology_(topology), log_(log) {}

  /// Makes `index` this rank's GPU. Throws if the rank already uses another.
  Device& open(int index);
  /// Returns this rank's GPU, and picks one by local rank if it has none yet. A rank that has
  /// called join() takes part in GPU collectives without ever having named a device.
  Device& open_any();
  /// An event that follows all work now queued on `stream`.
  Event inputs_ready(int index, GpuStream stream);

  /// Valid only once the GPU is open.
  GpuVersions versions() const { return driver_->versions(); }
  WorkTracker& tracker() { return *tracker_; }
  NcclCommunicators& communicators() { return communicators_; }
  LaunchOrder& launch_order() { return launch_order_; }
  /// True only the first time, so that the warning is logged once and not once per process set.
  bool is_first_fallback() { return !std::exchange(fell_back_, true); }

  bool busy() const { return is_open_ && tracker_->busy(); }
  /// Whether a batch is only partly enqueued, or still awaits its NaN check.
  bool is_mid_launch() const { return busy() && tracker_->is_mid_launch(); }
  /// Completes the work that the device has finished. Returns whether there was any.
  bool poll() { return is_open_ && tracker_->poll(); }
  /// The slower checks, to run when idle. Throws if launched work can no longer finish.
  void check();
  /// For a clean exit, with no pending work.
  void close();
  /// Aborts the running collectives. Returns whether the stream has drained, so that no tensor is
  /// still in use. It cannot drain while it waits for one of the program's own kernels.
  bool abort();
  void fail_pending_work(const Error& error);

 private:
  GpuDriver* driver_;
  const Settings& settings_;
  const Topology& topology_;
  const Log& log_;
  std::mutex opening_;
  std::atomic<bool> is_open_ = false;
  std::shared_ptr<Device> device_;
  std::unique_ptr<WorkTracker> tracker_;
  NcclCommunicators communicators_;
  LaunchOrder launch_order_;
  bool fell_back_ = false;
};

}  // namespace roundel
