// The interface to CUDA and NCCL. It has every call that Roundel makes to them, and needs none of
// their headers. The CUDA module (module/) implements it, and so does the tests' simulated GPU.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "collectives/cuda/coding.h"
#include "collectives/cuda/fusion.h"
#include "roundel/request.h"

namespace roundel {

using GpuStream = void*;
using GpuEvent = void*;
using NcclComm = void*;
using NcclId = std::array<char, 128>;

struct GpuVersions {
  int driver = 0;               ///< The newest CUDA that the driver supports, such as 12040, or 0.
  int runtime = 0;              ///< The CUDA that the module was built with.
  int oldest_architecture = 0;  ///< The oldest that the module has code for, such as 75.
};

struct GpuInfo {
  std::string name;
  std::string uuid;
  std::string pci_bus_id;
  int architecture = 0;
  bool supports_gpudirect = false;
};

/// One NCCL call. `count` is per member. For a rooted collective, `peer` is the root.
struct NcclCall {
  enum class Kind : std::uint8_t {
    allreduce,
    reducescatter,
    allgather,
    reduce,
    broadcast,
    send,
    receive,
  };

  Kind kind;
  const void* from;
  void* to;
  std::int64_t count;
  DType dtype;
  ReduceOp op = ReduceOp::sum;
  int peer = 0;
};

/// Bound to one device. Any thread may call it, and that thread's current device is left unchanged.
/// No call waits for the device unless it says so. A failure throws `ErrorCode::device`, with
/// CUDA's or NCCL's message.
class GpuApi {
 public:
  GpuApi() = default;
  GpuApi(const GpuApi&) = delete;
  GpuApi& operator=(const GpuApi&) = delete;
  virtual ~GpuApi() = default;

  virtual GpuInfo info() = 0;
  virtual std::int64_t free_bytes() = 0;
  /// In stream order. Returns null if the device is out of memory.
  virtual void* allocate(std::int64_t bytes, GpuStream stream) = 0;
  virtual void release(void* memory, GpuStream stream) noexcept = 0;
  /// Host memory that kernels can address. Releasing it waits for the device.
  virtual void* allocate_pinned(std::int64_t bytes) = 0;
  virtual void release_pinned(void* memory) noexcept = 0;

  /// The stream has the highest priority, and does not synchronize with the default stream.
  virtual GpuStream create_stream() = 0;
  virtual void destroy_stream(GpuStream stream) noexcept = 0;
  virtual bool is_capturing(GpuStream stream) = 0;
  virtual GpuEvent create_event() = 0;
  virtual void destroy_event(GpuEvent event) noexcept = 0;
  virtual void record(GpuEvent event, GpuStream stream) = 0;
  virtual void wait(GpuStream stream, GpuEvent event) = 0;
  virtual bool has_happened(GpuEvent event) = 0;

  virtual void launch(const fusion::Batch& batch, GpuStream stream) = 0;
  virtual void launch(const fusion::Strided& job, GpuStream stream) = 0;
  virtual void launch(const coding::Launch& batch, GpuStream stream) = 0;
  /// Makes the stream write `value` to pinned memory, which stays readable after a device fault.
  virtual void mark(std::uint64_t* pinned, std::uint64_t value, GpuStream stream) = 0;
  virtual void copy(void* to, const void* from, std::int64_t bytes, GpuStream stream) = 0;

  /// Such as 22809. Loads NCCL at the first call, and throws the reason if it cannot.
  virtual int nccl_version() = 0;
  virtual NcclId nccl_unique_id() = 0;
  /// Communicators do not block: after this and after `nccl_enqueue`, poll `nccl_is_idle`.
  virtual NcclComm nccl_start(const NcclId& id, int rank, int size) = 0;
  /// The calls form one NCCL group.
  virtual void nccl_enqueue(NcclComm comm, std::span<const NcclCall> calls, GpuStream stream) = 0;
  /// Whether the last call has taken effect. Throws the communicator's error, if it has one.
  virtual bool nccl_is_idle(NcclComm comm) = 0;
  virtual void nccl_finalize(NcclComm comm) = 0;
  /// Both free the communicator, and may wait for the device.
  virtual void nccl_destroy(NcclComm comm) noexcept = 0;
  virtual void nccl_abort(NcclComm comm) noexcept = 0;
};

class GpuDriver {
 public:
  /// These need no device.
  virtual GpuVersions versions() = 0;
  virtual int device_count() = 0;
  virtual std::shared_ptr<GpuApi> open(int device) = 0;

 protected:
  ~GpuDriver() = default;
};

}  // namespace roundel
