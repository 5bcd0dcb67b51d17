#include "gpu/simulated_gpu.h"

#include <cstring>
#include <future>

#include "support/job.h"

namespace roundel::test {
namespace {

/// An event's state is that of its latest recording.
using Recording = std::shared_future<void>;

SimulatedStream& stream_at(GpuStream stream) { return *static_cast<SimulatedStream*>(stream); }

bool is_ready(const Recording& recording, int milliseconds) {
  return recording.wait_for(std::chrono::milliseconds(milliseconds)) == std::future_status::ready;
}

}  // namespace

void run_kernel(const fusion::Batch& batch) {
  fusion::with_variant(batch.conversion, [&]<class V>(V) {
    // Backwards, since a GPU guarantees no order among threads.
    for (std::uint32_t index = batch.tiles * fusion::kThreads; index-- > 0;) {
      fusion::move_tile<typename V::Scalar, typename V::Wire, V::kDirection>(
          batch, index / fusion::kThreads, index % fusion::kThreads);
    }
  });
}

void run_kernel(const fusion::Strided& job) {
  fusion::with_variant(job.conversion, [&]<class V>(V) {
    for (std::uint32_t index = job.segment.count + fusion::kThreads; index-- > 0;) {
      fusion::move_scalar<typename V::Scalar, typename V::Wire, V::kDirection>(job, index);
    }
  });
}

struct SimulatedGpu::Comm {
  std::shared_ptr<SimulatedNccl> shared;
  int rank = 0;
  std::atomic<bool> aborted = false;
  /// As with NCCL, the kernel reaches the stream only some time after the call.
  std::function<void()> launch;
  int polls = 0;
};

SimulatedGpu::SimulatedGpu(GpuTraits traits, std::shared_ptr<SimulatedFabric> fabric, unsigned seed)
    : traits_(std::move(traits)),
      fabric_(std::move(fabric)),
      user_stream_(seed),
      own_stream_(~seed) {}

SimulatedGpu::~SimulatedGpu() = default;

void SimulatedGpu::check() const {
  if (faulted_)
    throw Error(ErrorCode::device,
                "cudaErrorIllegalAddress, an illegal memory access was encountered");
}

void SimulatedGpu::enqueue(GpuStream stream, std::function<void()> kernel) {
  check();
  stream_at(stream).push([this, kernel = std::move(kernel)] {
    if (!faulted_) kernel();
  });
}

void* SimulatedGpu::allocate(std::int64_t bytes, GpuStream /*stream*/) {
  if (bytes > free_bytes()) return nullptr;
  allocated += bytes;
  return allocate_pinned(bytes);
}

void* SimulatedGpu::allocate_pinned(std::int64_t bytes) {
  check();
  std::vector<std::byte> poisoned(bytes);
  void* address = std::memset(poisoned.data(), 0x5a, bytes);
  const std::scoped_lock lock(mutex_);
  memory_[address] = std::move(poisoned);
  return address;
}

void SimulatedGpu::release(void* memory, GpuStream stream) noexcept {
  stream_at(stream).push([this, memory] {
    const std::scoped_lock lock(mutex_);
    allocated -= std::ssize(memory_.extract(memory).mapped());
  });
}

GpuEvent SimulatedGpu::create_event() { return new Recording; }
void SimulatedGpu::destroy_event(GpuEvent event) noexcept { delete static_cast<Recording*>(event); }

void SimulatedGpu::record(GpuEvent event, GpuStream stream) {
  check();
  const auto reached = std::make_shared<std::promise<void>>();
  *static_cast<Recording*>(event) = reached->get_future().share();
  stream_at(stream).push([reached] { reached->set_value(); });
}

void SimulatedGpu::wait(GpuStream stream, GpuEvent event) {
  if (stream == &own_stream_ ? traits_.skips_waits_for_inputs : traits_.skips_waits_for_results)
    return;
  enqueue(stream, [recording = *static_cast<Recording*>(event)] { recording.wait(); });
}

bool SimulatedGpu::has_happened(GpuEvent event) {
  const bool happened = is_ready(*static_cast<Recording*>(event), 0);
  check();
  return happened;
}

void SimulatedGpu::launch(const fusion::Batch& batch, GpuStream stream) {
  ++kernel_launches;
  enqueue(stream, [batch] { run_kernel(batch); });
}

void SimulatedGpu::launch(const fusion::Strided& job, GpuStream stream) {
  ++kernel_launches;
  enqueue(stream, [job] { run_kernel(job); });
}

void SimulatedGpu::launch(const coding::Launch& batch, GpuStream stream) {
  ++kernel_launches;
  enqueue(stream, [batch] {
    for (std::uint32_t tile = batch.tiles; tile-- > 0;) {
      std::vector<coding::Scalar> threads;
      threads.reserve(kBlockScalars);
      std::uint32_t largest = 0;
      for (std::uint32_t thread = kBlockScalars; thread-- > 0;) {
        largest = std::max(largest, threads.emplace_back(batch, tile, thread).magnitude_bits());
      }
      for (const coding::Scalar& thread : threads) thread.finish(largest);
    }
  });
}

// NOLINTNEXTLINE(readability-non-const-parameter)
void SimulatedGpu::mark(std::uint64_t* pinned, std::uint64_t value, GpuStream stream) {
  enqueue(stream, [=] { std::atomic_ref(*pinned).store(value); });
}

void SimulatedGpu::copy(void* to, const void* from, std::int64_t bytes, GpuStream stream) {
  ++copies;
  enqueue(stream, [=] { std::memcpy(to, from, bytes); });
}

int SimulatedGpu::nccl_version() {
  if (traits_.nccl_version != 0) return traits_.nccl_version;
  throw Error(ErrorCode::device, "libnccl.so.2: cannot open shared object file");
}

NcclId SimulatedGpu::nccl_unique_id() {
  const std::scoped_lock lock(fabric_->mutex);
  NcclId id{};
  std::to_string(++fabric_->last_id).copy(id.data(), id.size());
  return id;
}

NcclComm SimulatedGpu::nccl_start(const NcclId& id, int rank, int size) {
  ++nccl_starts;
  const std::scoped_lock lock(fabric_->mutex, mutex_);
  std::shared_ptr<SimulatedNccl>& shared = fabric_->communicators[id];
  if (!shared) shared = std::make_shared<SimulatedNccl>(size);
  if (!traits_.nccl_start_hangs) shared->join();
  Comm& comm = *comms_.emplace_back(std::make_unique<Comm>());
  comm.shared = shared;
  comm.rank = rank;
  return &comm;
}

void SimulatedGpu::nccl_enqueue(NcclComm handle, std::span<const NcclCall> calls,
                                GpuStream stream) {
  auto* comm = static_cast<Comm*>(handle);
  EXPECT(!comm->launch && !comm->aborted && comm->shared->is_complete());
  comm->launch = [=, this, group = std::vector(calls.begin(), calls.end())] {
    if (!traits_.nccl_connect_error.empty())
      throw Error(ErrorCode::device, traits_.nccl_connect_error);
    enqueue(stream, [=] { comm->shared->run(comm->rank, group, comm->aborted); });
  };
  const std::scoped_lock lock(mutex_);
  nccl_calls_.insert(nccl_calls_.end(), calls.begin(), calls.end());
}

bool SimulatedGpu::nccl_is_idle(NcclComm handle) {
  auto* comm = static_cast<Comm*>(handle);
  if (!traits_.nccl_start_error.empty()) throw Error(ErrorCode::device, traits_.nccl_start_error);
  if (comm->launch && ++comm->polls % 3 == 0) std::exchange(comm->launch, nullptr)();
  return !comm->launch && comm->shared->is_complete();
}

void SimulatedGpu::nccl_abort(NcclComm comm) noexcept {
  ++nccl_aborts;
  static_cast<Comm*>(comm)->aborted = true;
}

std::vector<NcclCall> SimulatedGpu::nccl_calls() const {
  const std::scoped_lock lock(mutex_);
  return nccl_calls_;
}

}  // namespace roundel::test
