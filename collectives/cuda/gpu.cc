#include "collectives/cuda/gpu.h"

#include <thread>

#include "base/errors.h"
#include "collectives/cuda/compatibility.h"

namespace roundel {
namespace {

constexpr Seconds kCloseTime{10};
/// Short, because the program gets its error only after the abort.
constexpr Seconds kAbortTime{2};

bool drain(Device& device, Clock::time_point deadline) {
  try {
    const Event end = device.record(device.stream());
    while (!device.api().has_happened(end.get())) {
      if (Clock::now() >= deadline) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return true;
  } catch (const Error&) {
    return true;  // Nothing runs on a device that has faulted.
  }
}

}  // namespace

Device& Gpu::open(int index) {
  if (!is_open_) {
    const std::scoped_lock lock(opening_);
    if (!is_open_) {
      if (driver_ == nullptr) driver_ = &load_gpu_driver();
      auto device = std::make_shared<Device>(open_checked(*driver_, index), index);
      tracker_ = std::make_unique<WorkTracker>(*device, settings_, log_, topology_.rank);
      device_ = std::move(device);
      is_open_ = true;
    }
  }
  if (index != device_->index()) {
    reject("this tensor is on GPU {}, but this rank uses GPU {}; a rank has one GPU", index,
           device_->index());
  }
  return *device_;
}

Device& Gpu::open_any() {
  if (is_open_) return *device_;
  GpuDriver& driver = driver_ != nullptr ? *driver_ : load_gpu_driver();
  check_driver(driver.versions());
  const int local_rank =
      settings_.generation >= 0 ? static_cast<int>(settings_.slot) : topology_.self().local_rank;
  return open(local_rank % std::max(driver.device_count(), 1));
}

Event Gpu::inputs_ready(int index, GpuStream stream) {
  Device& device = open(index);
  if (device.api().is_capturing(stream)) reject("a collective cannot be captured in a CUDA graph");
  return device.record(stream);
}

void Gpu::check() {
  if (!is_open_) return;
  communicators_.close_unused();
  if (tracker_->busy()) tracker_->check_pending();
}

void Gpu::close() {
  if (is_open_ && !communicators_.close_all(true, after(kCloseTime))) device_->abandon();
}

bool Gpu::abort() {
  if (!is_open_) return true;
  const Clock::time_point deadline = after(kAbortTime);
  const bool is_quiet = communicators_.close_all(false, deadline) && drain(*device_, deadline);
  if (!is_quiet) device_->abandon();
  return is_quiet;
}

void Gpu::fail_pending_work(const Error& error) {
  if (is_open_) tracker_->fail_all(error);
}

}  // namespace roundel
