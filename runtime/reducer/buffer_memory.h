#pragma once

#include <cstddef>

#include "runtime/reducer/submitter.h"

namespace roundel {

/// Allocates, copies and adds contiguous tensors. On a GPU it does so in the order of one stream.
class BufferMemory {
 public:
  BufferMemory(const Submitter& submitter, void* stream) : submitter_(submitter), stream_(stream) {}

  void* stream() const { return stream_; }

  GradientStore::Buffer zeros_like(const Tensor& like);
  void copy(const Tensor& to, const Tensor& from);
  /// On a GPU the sum is made on the host, which waits for the stream. Only a reduction that takes
  /// several rounds for one gradient needs it, so it has no kernel.
  void add(const Tensor& total, const Tensor& part);

 private:
  Device& device_of(const Tensor& tensor) const;

  const Submitter& submitter_;
  void* stream_;
  /// Both are pinned, and allocated at their first use.
  std::byte* zeros_ = nullptr;
  std::byte* staging_ = nullptr;
};

}  // namespace roundel
