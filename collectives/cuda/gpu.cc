#include "collectives/cuda/gpu.h"

#include "base/errors.h"
#include "collectives/cuda/compatibility.h"

namespace roundel {

Device& Gpu::open(int index) {
  if (!is_open_) {
    const std::scoped_lock lock(opening_);
    if (!is_open_) {
      if (driver_ == nullptr) driver_ = &load_gpu_driver();
      auto device = std::make_shared<Device>(open_checked(*driver_, index), index);
      tracker_ = std::make_unique<Tracker>(*device, settings_, log_, topology_.rank);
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
  return open(topology_.self().local_rank % std::max(driver.device_count(), 1));
}

Event Gpu::inputs_ready(int index, GpuStream stream) {
  Device& device = open(index);
  if (device.api().is_capturing(stream)) reject("a collective cannot be captured in a CUDA graph");
  return device.record(stream);
}

void Gpu::check() {
  if (!is_open_) return;
  communicators_.close_unused();
  if (tracker_->busy()) tracker_->check_flights();
}

void Gpu::close(const Error* error) {
  if (!is_open_) return;
  if (!communicators_.close_all(error == nullptr) || tracker_->busy()) device_->abandon();
  if (error != nullptr) tracker_->fail_all(*error);
}

}  // namespace roundel
