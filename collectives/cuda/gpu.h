#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "base/log.h"
#include "base/settings/settings.h"
#include "collectives/cuda/device.h"
#include "collectives/cuda/launch_order.h"
#include "collectives/cuda/nccl_communicator.h"
#include "collectives/cuda/tracker.h"
#include "control/topology/topology.h"

namespace roundel {

/// A rank's side of all GPU work. It does nothing, and loads nothing, until the first CUDA tensor.
/// Only `open` and `inputs_ready` may be called by a thread that is not advancing operations.
class Gpu {
 public:
  /// A null `driver` means the CUDA module.
  Gpu(GpuDriver* driver, const Settings& settings, const Topology& topology, const Log& log)
      : driver_(driver), settings_(settings), topology_(topology), log_(log) {}

  /// Makes `index` this rank's GPU, or rejects it if the rank already has another.
  Device& open(int index);
  /// For a rank that stands in for a collective, and may never have named a GPU.
  Device& open_any();
  /// An event behind everything that is now on `stream`.
  Event inputs_ready(int index, GpuStream stream);

  /// Only once it is open.
  GpuVersions versions() const { return driver_->versions(); }
  Tracker& tracker() { return *tracker_; }
  NcclCommunicators& communicators() { return communicators_; }
  LaunchOrder& launch_order() { return launch_order_; }
  /// True the first time, so that a fallback is announced once however many sets take it.
  bool is_first_fallback() { return !std::exchange(fell_back_, true); }

  bool busy() const { return is_open_ && tracker_->busy(); }
  /// Whether a batch is only partly on the stream.
  bool is_mid_launch() const { return busy() && tracker_->is_mid_launch(); }
  /// Lands finished work, and says whether there was any.
  bool poll() { return is_open_ && tracker_->poll(); }
  /// The slower checks, for an idle moment. Throws if launched work can no longer finish.
  void check();
  /// For a clean exit, with nothing in flight.
  void close();
  /// Makes running collectives quit. Returns whether the stream has let go of all tensors, which it
  /// cannot while it waits behind a kernel of the program's.
  bool abort();
  void fail_flights(const Error& error);

 private:
  GpuDriver* driver_;
  const Settings& settings_;
  const Topology& topology_;
  const Log& log_;
  std::mutex opening_;
  std::atomic<bool> is_open_ = false;
  std::shared_ptr<Device> device_;
  std::unique_ptr<Tracker> tracker_;
  NcclCommunicators communicators_;
  LaunchOrder launch_order_;
  bool fell_back_ = false;
};

}  // namespace roundel
