// Owners for NCCL communicators, which close them without ever blocking the caller.
#pragma once

#include <future>
#include <memory>
#include <span>
#include <vector>

#include "base/clock.h"
#include "base/task.h"
#include "collectives/cuda/gpu_api.h"

namespace roundel {

/// Owns one non-blocking NCCL communicator.
class NcclCommunicator {
 public:
  NcclCommunicator(std::shared_ptr<GpuApi> api, const NcclId& id, int rank, int size)
      : api_(std::move(api)), comm_(api_->nccl_start(id, rank, size)), rank_(rank), size_(size) {}
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;
  ~NcclCommunicator() { close(false); }

  int rank() const { return rank_; }
  int size() const { return size_; }
  /// Throws the communicator's error, if it has one.
  bool is_idle() const { return api_->nccl_is_idle(comm_); }

  /// Enqueue nothing else on the stream until the result has been awaited: NCCL launches its kernel
  /// later, from a thread of its own.
  auto enqueue(std::span<const NcclCall> calls, GpuStream stream) const {
    api_->nccl_enqueue(comm_, calls, stream);
    return poll_until([this] { return is_idle(); });
  }
  auto enqueue(NcclCall call, GpuStream stream) const {
    return enqueue(std::span(&call, 1), stream);
  }

  /// Closing can block, so it runs on a separate thread. If `gracefully`, it first lets the last
  /// sends reach the peers. Otherwise it aborts the running kernels.
  std::future<void> close(bool gracefully);

 private:
  std::shared_ptr<GpuApi> api_;
  NcclComm comm_;
  int rank_;
  int size_;
};

/// All of a rank's NCCL communicators. `close_unused` closes those that have no other owner.
class NcclCommunicators {
 public:
  std::shared_ptr<NcclCommunicator> open(std::shared_ptr<GpuApi> api, const NcclId& id, int rank,
                                         int size);
  void close_unused();
  /// Aborts one that failed to start.
  void discard(const std::shared_ptr<NcclCommunicator>& communicator);
  /// Returns whether they all closed in time.
  bool close_all(bool gracefully, Clock::time_point deadline);

 private:
  std::vector<std::shared_ptr<NcclCommunicator>> open_;
  std::vector<std::future<void>> closing_;
};

}  // namespace roundel
