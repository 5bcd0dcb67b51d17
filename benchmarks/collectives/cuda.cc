// The benchmark on CUDA tensors, with plain NCCL as its baseline.
#include "collectives/cuda/module/device_scope.h"
#include "collectives/cuda/module/nccl_library.h"
#include "roundel_library.h"

namespace roundel::bench {
namespace {

class GpuMemory final : public Memory {
 public:
  explicit GpuMemory(int local_rank) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver == 0) fail(ErrorCode::device, "no NVIDIA driver is installed");
    int count = 0;
    check_cuda(cudaGetDeviceCount(&count), "cudaGetDeviceCount");
    device_ = local_rank % count;
    check_cuda(cudaSetDevice(device_), "cudaSetDevice");
    check_cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cudaStreamCreate");
  }

  int device() const override { return device_; }
  void* stream() const override { return stream_; }
  std::shared_ptr<std::byte> allocate(std::size_t bytes) override {
    void* memory = nullptr;
    check_cuda(cudaMalloc(&memory, bytes), "cudaMalloc");
    return {static_cast<std::byte*>(memory), cudaFree};
  }
  void copy(void* to, const void* from, std::size_t bytes) override {
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "cudaMemcpyAsync");
    synchronize();
  }
  void synchronize() override {
    check_cuda(cudaStreamSynchronize(stream_), "cudaStreamSynchronize");
  }

 private:
  int device_ = 0;
  cudaStream_t stream_ = nullptr;
};

/// Plain calls on a blocking NCCL communicator. Roundel only broadcasts its id and sums the times.
class NcclBaseline final : public RoundelLibrary {
 public:
  NcclBaseline(const Options& options, Runtime& runtime, Memory& memory)
      : RoundelLibrary(options, runtime, memory), options_(options) {
    ncclUniqueId id{};
    if (runtime.rank() == 0) nccl_.check(nccl_.get_unique_id(&id), "ncclGetUniqueId");
    runtime.run({Collective::broadcast, {in_place({&id, DType::uint8, {sizeof id}})}});
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    nccl_.check(nccl_.init_rank_config(&comm_, runtime.size(), id, runtime.rank(), &config),
                "ncclCommInitRankConfig");
  }
  NcclBaseline(const NcclBaseline&) = delete;
  NcclBaseline& operator=(const NcclBaseline&) = delete;
  ~NcclBaseline() override { nccl_.destroy(comm_); }

  void run(const Call& call) override {
    const NcclCall bare{
        kind(),         call.input,  call.output,  std::min(call.input_count, call.output_count),
        options_.dtype, options_.op, options_.root};
    nccl_.check(nccl_.enqueue(bare, comm_, static_cast<cudaStream_t>(memory().stream())), "NCCL");
  }

 private:
  NcclCall::Kind kind() const {
    switch (options_.collective) {
      case Collective::allreduce: return NcclCall::Kind::allreduce;
      case Collective::allgather: return NcclCall::Kind::allgather;
      case Collective::reducescatter: return NcclCall::Kind::reducescatter;
      case Collective::broadcast: return NcclCall::Kind::broadcast;
      case Collective::reduce: return NcclCall::Kind::reduce;
      default:
        reject("--baseline nccl has allreduce, allgather, reducescatter, broadcast and reduce");
    }
  }

  const Options& options_;
  const NcclLibrary& nccl_ = NcclLibrary::get();
  ncclComm_t comm_ = nullptr;
};

}  // namespace

int run_cuda_benchmark(const Options& options, Runtime& runtime) {
  GpuMemory memory(runtime.local_rank());
  if (options.baseline == "nccl") {
    NcclBaseline library(options, runtime, memory);
    return run_benchmark(options, library);
  }
  RoundelLibrary library(options, runtime, memory);
  return run_benchmark(options, library);
}

}  // namespace roundel::bench
