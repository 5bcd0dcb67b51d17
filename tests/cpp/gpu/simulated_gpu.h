// Simulates CUDA and NCCL, so that the GPU code is tested without hardware. "Device memory" is host
// memory that only the streams' threads touch. The kernels are the real ones, run thread by thread.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "collectives/cuda/gpu_api.h"
#include "gpu/simulated_nccl.h"
#include "gpu/simulated_stream.h"

namespace roundel::test {

/// Where the GPUs of a job find each other's communicators.
struct SimulatedFabric {
  std::mutex mutex;
  std::map<NcclId, std::shared_ptr<SimulatedNccl>> communicators;
  int last_id = 0;
};

/// A simulated machine's properties, and the faults to inject.
struct GpuTraits {
  GpuVersions versions{.driver = 13000, .runtime = 13000, .oldest_architecture = 75};
  GpuInfo info{
      .name = "Simulated GPU", .uuid = "", .pci_bus_id = "0000:82:00.0", .architecture = 90};
  int nccl_version = 22809;  ///< 0 if there is no NCCL.
  std::int64_t memory = std::int64_t{1} << 30;
  std::string nccl_start_error{};
  std::string nccl_connect_error{};  ///< Raised by the first collective.
  bool nccl_start_hangs = false;
  /// These drop stream waits, to prove that the tests notice a missing dependency.
  bool skips_waits_for_inputs = false;
  bool skips_waits_for_results = false;
};

void run_kernel(const fusion::Batch& batch);
void run_kernel(const fusion::Strided& job);

class SimulatedGpu final : public GpuApi,
                           public GpuDriver,
                           public std::enable_shared_from_this<SimulatedGpu> {
 public:
  SimulatedGpu(GpuTraits traits, std::shared_ptr<SimulatedFabric> fabric, unsigned seed);
  ~SimulatedGpu() override;

  /// The program's own stream.
  GpuStream user_stream() { return &user_stream_; }
  /// Runs `kernel` in stream order, or not at all once the device has faulted.
  void enqueue(GpuStream stream, std::function<void()> kernel);
  void synchronize() { user_stream_.synchronize(); }
  /// From now on every call fails, as after an illegal access.
  void fault() { faulted_ = true; }

  std::atomic<int> kernel_launches = 0;
  std::atomic<int> nccl_starts = 0;
  std::atomic<int> nccl_aborts = 0;
  std::atomic<int> nccl_destroys = 0;
  std::atomic<int> copies = 0;
  std::atomic<std::int64_t> allocated = 0;
  std::vector<NcclCall> nccl_calls() const;

  GpuVersions versions() override { return traits_.versions; }
  int device_count() override { return 2; }
  std::shared_ptr<GpuApi> open(int /*device*/) override { return shared_from_this(); }

  GpuInfo info() override { return traits_.info; }
  std::int64_t free_bytes() override { return traits_.memory - allocated; }
  void* allocate(std::int64_t bytes, GpuStream stream) override;
  void release(void* memory, GpuStream stream) noexcept override;
  void* allocate_pinned(std::int64_t bytes) override;
  void release_pinned(void* /*memory*/) noexcept override {}
  GpuStream create_stream() override { return &own_stream_; }
  void destroy_stream(GpuStream /*stream*/) noexcept override {}
  bool is_capturing(GpuStream /*stream*/) override { return false; }
  GpuEvent create_event() override;
  void destroy_event(GpuEvent event) noexcept override;
  void record(GpuEvent event, GpuStream stream) override;
  void wait(GpuStream stream, GpuEvent event) override;
  bool has_happened(GpuEvent event) override;
  void launch(const fusion::Batch& batch, GpuStream stream) override;
  void launch(const fusion::Strided& job, GpuStream stream) override;
  void launch(const coding::Launch& batch, GpuStream stream) override;
  void mark(std::uint64_t* pinned, std::uint64_t value, GpuStream stream) override;
  void copy(void* to, const void* from, std::int64_t bytes, GpuStream stream) override;

  int nccl_version() override;
  NcclId nccl_unique_id() override;
  NcclComm nccl_start(const NcclId& id, int rank, int size) override;
  void nccl_enqueue(NcclComm comm, std::span<const NcclCall> calls, GpuStream stream) override;
  bool nccl_is_idle(NcclComm comm) override;
  void nccl_finalize(NcclComm /*comm*/) override {}
  void nccl_destroy(NcclComm /*comm*/) noexcept override { ++nccl_destroys; }
  void nccl_abort(NcclComm comm) noexcept override;

 private:
  struct Comm;

  void check() const;

  GpuTraits traits_;
  std::shared_ptr<SimulatedFabric> fabric_;
  std::atomic<bool> faulted_ = false;
  mutable std::mutex mutex_;
  std::map<void*, std::vector<std::byte>> memory_;
  std::vector<std::unique_ptr<Comm>> comms_;
  std::vector<NcclCall> nccl_calls_;
  SimulatedStream user_stream_;
  SimulatedStream own_stream_;
};

}  // namespace roundel::test
