// An average needs no special care: the mean of equal hosts' means is the mean.
#include "collectives/cuda/gpu_algorithms.h"
#include "collectives/cuda/pipeline.h"

namespace roundel {
namespace {

using Kind = NcclCall::Kind;

/// The two stages within a host, for chunks of at most `length` scalars.
class WithinHost {
 public:
  struct Shard {
    std::byte* memory;
    std::int64_t count;
  };

  WithinHost(const GpuJob& job, const NcclCommunicator& within, std::int64_t most_shard_bytes)
      : job_(job), within_(within) {
    const std::int64_t bytes =
        std::min(std::ssize(slot_of(job.buffer, 0)) / within.size(), most_shard_bytes);
    length_ = Window::capacity(job.plan, bytes) * within.size();
  }

  std::int64_t chunks() const { return ceil_div(job_.plan.longest, length_); }

  /// This rank's share of a chunk, which is padded to divide evenly. It is always in the buffer.
  Shard shard(std::int64_t chunk) const {
    const std::int64_t count = ceil_div(window(chunk).sends[0].count, within_.size());
    return {slot_of(job_.buffer, chunk).data() + job_.plan.bytes(count * within_.rank()), count};
  }

  NcclCall call(Kind kind, const void* from, void* to, std::int64_t count) const {
    return {kind, from, to, count, job_.plan.wire(), packed_op(job_.plan)};
  }

  Task<> reduce_scatter(std::int64_t chunk) const {
    const Window packed = window(chunk);
    const std::byte* input = tensor_memory(packed.sends[0]);
    if (input == nullptr) {
      job_.packer.pack(packed.sends);
      input = packed.sends[0].memory;
    }
    const Shard own = shard(chunk);
    co_await within_.enqueue(call(Kind::reducescatter, input, own.memory, own.count),
                             job_.device.stream());
  }

  Task<> allgather(std::int64_t chunk) const {
    const Window packed = window(chunk);
    std::byte* direct = tensor_memory(packed.receives[0]);
    std::byte* output = direct != nullptr ? direct : packed.receives[0].memory;
    const Shard own = shard(chunk);
    co_await within_.enqueue(call(Kind::allgather, own.memory, output, own.count),
                             job_.device.stream());
    if (direct == nullptr) job_.packer.unpack(packed.receives);
  }

 private:
  Window window(std::int64_t chunk) const {
    return Window::in_buffer(job_.plan, chunk * length_, length_,
                             slot_of(job_.buffer, chunk).data());
  }

  /// Null if the stretch has to go through the buffer.
  std::byte* tensor_memory(const Packer::Stretch& stretch) const {
    const bool usable = job_.in_place && stretch.count % within_.size() == 0;
    return usable ? stretch.sequence->address(stretch.start, stretch.count) : nullptr;
  }

  const GpuJob& job_;
  const NcclCommunicator& within_;
  std::int64_t length_;
};

struct ThroughHost {
  Task<> down(std::int64_t chunk) const {
    co_await host.reduce_scatter(chunk);
    const auto [memory, count] = host.shard(chunk);
    job.device.api().copy(pinned(chunk), memory, job.plan.bytes(count), job.device.stream());
  }
  Task<> on_host(std::int64_t chunk) const {
    const Packer::Stretch shard{nullptr, 0, host.shard(chunk).count, pinned(chunk)};
    return run_packed(between, job.plan, {{shard}, {shard}}, shard.count);
  }
  Task<> up(std::int64_t chunk) const {
    const auto [memory, count] = host.shard(chunk);
    job.device.api().copy(memory, pinned(chunk), job.plan.bytes(count), job.device.stream());
    return host.allgather(chunk);
  }
  std::byte* pinned(std::int64_t chunk) const {
    return slot_of(job.device.staging(), chunk).data();
  }

  const GpuJob& job;
  const WithinHost& host;
  Communicator& between;
};

}  // namespace

Task<> allreduce_hierarchical(const GpuJob& job, const GpuCommunicators& comms) {
  const WithinHost host(job, *comms.within, std::ssize(job.buffer));
  for (std::int64_t chunk = 0; chunk < host.chunks(); ++chunk) {
    co_await host.reduce_scatter(chunk);
    const WithinHost::Shard own = host.shard(chunk);
    co_await comms.between->enqueue(host.call(Kind::allreduce, own.memory, own.memory, own.count),
                                    job.device.stream());
    co_await host.allgather(chunk);
  }
}

Task<> allreduce_hierarchical_host(const GpuJob& job, const GpuCommunicators& comms) {
  const WithinHost host(job, *comms.within, std::ssize(slot_of(job.device.staging(), 0)));
  const ThroughHost stages{job, host, *comms.between_on_host};
  co_await run_pipeline(job.device, host.chunks(), stages);
}

}  // namespace roundel
