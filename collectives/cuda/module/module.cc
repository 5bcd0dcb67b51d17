// The CUDA module: the implementation of `GpuApi` that the core loads at run time.
#include <cstring>
#include <mutex>

#include "collectives/cuda/gpu_api.h"
#include "collectives/cuda/module/device_scope.h"
#include "collectives/cuda/module/kernels.h"
#include "collectives/cuda/module/nccl_library.h"

// Calls a CUDA function with this device current, and names it if it fails.
#define CUDA_CALL(function, ...) check_cuda((scope(), function(__VA_ARGS__)), #function)

namespace roundel {
namespace {

cudaStream_t as_stream(GpuStream stream) { return static_cast<cudaStream_t>(stream); }
cudaEvent_t as_event(GpuEvent event) { return static_cast<cudaEvent_t>(event); }
ncclComm_t as_comm(NcclComm comm) { return static_cast<ncclComm_t>(comm); }
const NcclLibrary& nccl() { return NcclLibrary::get(); }

class Cuda final : public GpuApi {
 public:
  explicit Cuda(int device) : device_(device), context_(DeviceScope::primary_context(device)) {}
  ~Cuda() override {
    if (pool_ != nullptr) scope(), cudaMemPoolDestroy(pool_);
  }

  GpuInfo info() override {
    cudaDeviceProp properties{};
    CUDA_CALL(cudaGetDeviceProperties, &properties, device_);
    return {.name = properties.name,
            .uuid = std::string(properties.uuid.bytes, sizeof properties.uuid.bytes),
            .pci_bus_id = fmt::format("{:04x}:{:02x}:{:02x}.0", properties.pciDomainID,
                                      properties.pciBusID, properties.pciDeviceID),
            .architecture = (properties.major * 10) + properties.minor,
            .supports_gpudirect = properties.gpuDirectRDMASupported != 0};
  }

  std::int64_t free_bytes() override {
    std::size_t free = 0;
    std::size_t total = 0;
    CUDA_CALL(cudaMemGetInfo, &free, &total);
    return static_cast<std::int64_t>(free);
  }

  void* allocate(std::int64_t bytes, GpuStream stream) override {
    const DeviceScope current = scope();
    std::call_once(pool_made_, [this] { make_pool(); });
    void* memory = nullptr;
    const cudaError_t result = cudaMallocFromPoolAsync(&memory, bytes, pool_, as_stream(stream));
    if (result == cudaErrorMemoryAllocation) return nullptr;
    check_cuda(result, "cudaMallocFromPoolAsync");
    return memory;
  }
  void release(void* memory, GpuStream stream) noexcept override {
    scope(), cudaFreeAsync(memory, as_stream(stream));
  }
  void* allocate_pinned(std::int64_t bytes) override {
    void* memory = nullptr;
    CUDA_CALL(cudaHostAlloc, &memory, bytes, cudaHostAllocMapped);
    return memory;
  }
  void release_pinned(void* memory) noexcept override { scope(), cudaFreeHost(memory); }

  GpuStream create_stream() override {
    CUDA_CALL(load_kernels);
    int lowest = 0;
    int highest = 0;
    CUDA_CALL(cudaDeviceGetStreamPriorityRange, &lowest, &highest);
    cudaStream_t stream = nullptr;
    CUDA_CALL(cudaStreamCreateWithPriority, &stream, cudaStreamNonBlocking, highest);
    return stream;
  }
  void destroy_stream(GpuStream stream) noexcept override {
    scope(), cudaStreamDestroy(as_stream(stream));
  }
  bool is_capturing(GpuStream stream) override {
    cudaStreamCaptureStatus status{};
    CUDA_CALL(cudaStreamIsCapturing, as_stream(stream), &status);
    return status != cudaStreamCaptureStatusNone;
  }
  GpuEvent create_event() override {
    cudaEvent_t event = nullptr;
    CUDA_CALL(cudaEventCreateWithFlags, &event, cudaEventDisableTiming);
    return event;
  }
  void destroy_event(GpuEvent event) noexcept override {
    scope(), cudaEventDestroy(as_event(event));
  }
  void record(GpuEvent event, GpuStream stream) override {
    CUDA_CALL(cudaEventRecord, as_event(event), as_stream(stream));
  }
  void wait(GpuStream stream, GpuEvent event) override {
    CUDA_CALL(cudaStreamWaitEvent, as_stream(stream), as_event(event), 0);
  }
  bool has_happened(GpuEvent event) override {
    const cudaError_t result = (scope(), cudaEventQuery(as_event(event)));
    if (result != cudaErrorNotReady) check_cuda(result, "cudaEventQuery");
    return result == cudaSuccess;
  }

  void launch(const fusion::Batch& batch, GpuStream stream) override {
    CUDA_CALL(launch_kernel, batch, as_stream(stream));
  }
  void launch(const fusion::Strided& job, GpuStream stream) override {
    CUDA_CALL(launch_kernel, job, as_stream(stream));
  }
  void launch(const coding::Launch& batch, GpuStream stream) override {
    CUDA_CALL(launch_kernel, batch, as_stream(stream));
  }
  void mark(std::uint64_t* pinned, std::uint64_t value, GpuStream stream) override {
    CUDA_CALL(launch_mark, pinned, value, as_stream(stream));
  }
  void copy(void* to, const void* from, std::int64_t bytes, GpuStream stream) override {
    CUDA_CALL(cudaMemcpyAsync, to, from, bytes, cudaMemcpyDefault, as_stream(stream));
  }

  int nccl_version() override {
    int version = 0;
    nccl().check(nccl().get_version(&version), "ncclGetVersion");
    return version;
  }
  NcclId nccl_unique_id() override {
    ncclUniqueId id{};
    nccl().check((scope(), nccl().get_unique_id(&id)), "ncclGetUniqueId");
    return same_bits<NcclId>(id);
  }
  NcclComm nccl_start(const NcclId& id, int rank, int size) override {
    // NCCL reads only the fields of the configuration that its version knows.
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm = nullptr;
    const DeviceScope current = scope();
    nccl().check(nccl().init_rank_config(&comm, size, same_bits<ncclUniqueId>(id), rank, &config),
                 "ncclCommInitRankConfig");
    return comm;
  }
  void nccl_enqueue(NcclComm comm, std::span<const NcclCall> calls, GpuStream stream) override {
    const DeviceScope current = scope();
    nccl().check(nccl().group_start(), "ncclGroupStart");
    ncclResult_t result = ncclSuccess;
    for (const NcclCall& call : calls) {
      if (result != ncclSuccess && result != ncclInProgress) break;
      result = nccl().enqueue(call, as_comm(comm), as_stream(stream));
    }
    // A group left open would capture this thread's later NCCL calls, including the framework's.
    const ncclResult_t ended = nccl().group_end();
    nccl().check(result, "enqueueing a collective");
    nccl().check(ended, "ncclGroupEnd");
  }
  bool nccl_is_idle(NcclComm comm) override {
    ncclResult_t state = ncclSuccess;
    nccl().check(nccl().get_async_error(as_comm(comm), &state), "ncclCommGetAsyncError");
    return nccl().check(state, "the communicator reports");
  }
  void nccl_finalize(NcclComm comm) override {
    nccl().check((scope(), nccl().finalize(as_comm(comm))), "ncclCommFinalize");
  }
  void nccl_destroy(NcclComm comm) noexcept override { scope(), nccl().destroy(as_comm(comm)); }
  void nccl_abort(NcclComm comm) noexcept override { scope(), nccl().abort(as_comm(comm)); }

 private:
  /// As a temporary, it lasts to the end of the statement.
  DeviceScope scope() const { return DeviceScope(context_); }

  /// A separate pool, so that its release threshold does not affect the program's pool.
  void make_pool() {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = device_;
    CUDA_CALL(cudaMemPoolCreate, &pool_, &properties);
    std::uint64_t kept_bytes = 256 << 20;
    CUDA_CALL(cudaMemPoolSetAttribute, pool_, cudaMemPoolAttrReleaseThreshold, &kept_bytes);
    // Otherwise an allocation could make this stream wait for the one that freed the memory.
    int allowed = 0;
    CUDA_CALL(cudaMemPoolSetAttribute, pool_, cudaMemPoolReuseAllowInternalDependencies, &allowed);
  }

  int device_;
  CUcontext context_;
  std::once_flag pool_made_;
  cudaMemPool_t pool_ = nullptr;
};

class Driver final : public GpuDriver {
 public:
  GpuVersions versions() override {
    GpuVersions versions{.runtime = CUDART_VERSION, .oldest_architecture = oldest_architecture()};
    cudaDriverGetVersion(&versions.driver);
    return versions;
  }
  int device_count() override {
    int count = 0;
    const cudaError_t result = cudaGetDeviceCount(&count);
    if (result != cudaErrorNoDevice) check_cuda(result, "cudaGetDeviceCount");
    return count;
  }
  std::shared_ptr<GpuApi> open(int device) override { return std::make_shared<Cuda>(device); }
};

}  // namespace
}  // namespace roundel

extern "C" ROUNDEL_API roundel::GpuDriver* roundel_cuda_module() {
  static roundel::Driver driver;
  return &driver;
}
