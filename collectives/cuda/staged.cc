#include "collectives/cuda/gpu_algorithms.h"
#include "collectives/cuda/pipeline.h"

namespace roundel {
namespace {

/// The kernels address pinned memory themselves, so this needs no memory on the device.
struct Staged {
  Window window(std::int64_t chunk) const {
    return Window::in_buffer(job.plan, chunk * length, length, slot_of(staging, chunk).data());
  }

  Task<> down(std::int64_t chunk) const {
    job.packer.pack(window(chunk).sends);
    co_return;
  }
  Task<> on_host(std::int64_t chunk) const {
    const std::int64_t longest = std::min(length, job.plan.longest - (chunk * length));
    return run_packed(group, job.plan, window(chunk), longest);
  }
  Task<> up(std::int64_t chunk) const {
    job.packer.unpack(window(chunk).receives);
    co_return;
  }

  const GpuJob& job;
  Group& group;
  std::span<std::byte> staging = job.device.staging();
  std::int64_t length = Window::capacity(job.plan, std::ssize(slot_of(staging, 0)));
};

}  // namespace

Task<> run_staged(const GpuJob& job, Group& all) {
  const Staged stages{job, all};
  co_await run_pipeline(job.device, ceil_div(job.plan.longest, stages.length), stages);
}

}  // namespace roundel
