#include "transports/tcp/striped_stream.h"

#include <algorithm>

#include "transports/iovecs.h"

namespace roundel {
namespace {

constexpr std::size_t kStripeBytes = 128 << 10;

class StripedStream final : public Stream {
 public:
  explicit StripedStream(std::vector<std::unique_ptr<Stream>> streams)
      : streams_(std::move(streams)) {}

  std::size_t write(std::span<const iovec> parts) override {
    return move_striped(&Stream::write, parts, written_);
  }
  std::size_t read(std::span<const iovec> parts) override {
    return move_striped(&Stream::read, parts, read_);
  }
  bool is_readable() override { return stream_at(read_).is_readable(); }
  bool is_flushed() override {
    return std::ranges::all_of(streams_, [](const auto& stream) { return stream->is_flushed(); });
  }

 private:
  Stream& stream_at(std::size_t position) const {
    return *streams_[position / kStripeBytes % streams_.size()];
  }

  std::size_t move_striped(std::size_t (Stream::*move)(std::span<const iovec>),
                           std::span<const iovec> parts, std::size_t& position) {
    const std::size_t first = position;
    for (const std::size_t end = first + total_bytes(parts); position < end;) {
      const std::size_t size = std::min(end - position, kStripeBytes - (position % kStripeBytes));
      stripe_.clear();
      for_each_part(parts, position - first, size, [&](iovec part) { stripe_.push_back(part); });
      const std::size_t moved = (stream_at(position).*move)(stripe_);
      position += moved;
      if (moved < size) break;
    }
    return position - first;
  }

  std::vector<std::unique_ptr<Stream>> streams_;
  std::vector<iovec> stripe_;
  std::size_t written_ = 0;
  std::size_t read_ = 0;
};

}  // namespace

std::unique_ptr<Stream> stripe_over(std::vector<std::unique_ptr<Stream>> streams) {
  return std::make_unique<StripedStream>(std::move(streams));
}

}  // namespace roundel
