#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

#include "collectives/cuda/gpu_api.h"

namespace roundel {

/// A recorded event. It returns to its device's pool with the last copy.
using Event = std::shared_ptr<void>;

/// A rank's GPU: the stream on which all its collectives run, its events and its memory.
/// Events and allocations keep it alive.
class Device : public std::enable_shared_from_this<Device> {
 public:
  static constexpr std::int64_t kSmallestBuffer = 1 << 20;

  Device(std::shared_ptr<GpuApi> api, int index);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  GpuApi& api() const { return *api_; }
  const std::shared_ptr<GpuApi>& shared_api() const { return api_; }
  int index() const { return index_; }
  const GpuInfo& info() const { return info_; }
  GpuStream stream() const { return stream_; }

  /// Any thread may call it.
  Event record(GpuStream stream);

  /// Usable on this device's stream. If there is no room, the error says how much is free.
  void* allocate(std::int64_t bytes, std::string_view purpose);
  /// Zeroed pinned memory that lasts as long as the device. Any thread may call it.
  std::byte* allocate_pinned(std::int64_t bytes);

  /// Made at the first call: of `wanted` bytes, or of the largest half, quarter... that fits.
  std::span<std::byte> fusion_buffer(std::int64_t wanted);
  /// A few bytes whose value does not matter.
  void* scratch_word();
  /// Pinned memory through which chunks pass to and from the host.
  std::span<std::byte> staging();

  /// Leaves pinned memory unfreed, since freeing it would wait for work that may never end.
  void abandon() { abandoned_ = true; }

 private:
  std::shared_ptr<GpuApi> api_;
  int index_;
  GpuInfo info_;
  GpuStream stream_;
  std::mutex events_mutex_;
  std::vector<GpuEvent> idle_events_;
  std::span<std::byte> fusion_buffer_;
  void* scratch_word_ = nullptr;
  std::span<std::byte> staging_;
  std::mutex pinned_mutex_;
  std::vector<void*> pinned_;
  bool abandoned_ = false;
};

}  // namespace roundel
