#include "transports/stream_channel.h"

#include "base/errors.h"
#include "transports/local_buffer.h"
#include "transports/transfer.h"

namespace roundel {
namespace {

/// Sent first. The common part and then the lane follow it.
struct StreamHeader {
  std::uint32_t common = 0;
  std::uint32_t lane = 0;
};

/// One step's send to one peer, and the receive from it.
class PeerExchange {
 public:
  explicit PeerExchange(std::unique_ptr<Stream> stream)
      : stream_(std::move(stream)),
        out_(*stream_, Transfer::Direction::out),
        in_(*stream_, Transfer::Direction::in) {}

  void post(std::span<const std::byte> common, std::span<const std::byte> lane) {
    sent_ = {static_cast<std::uint32_t>(common.size()), static_cast<std::uint32_t>(lane.size())};
    out_.add(&sent_, sizeof sent_).add(common.data(), common.size()).add(lane.data(), lane.size());
    out_.advance();
    in_.add(&received_, sizeof received_);
    has_sizes_ = false;
  }

  bool is_complete(std::size_t capacity) {
    if (!has_sizes_ && in_.finish()) {
      const std::size_t size = std::size_t{received_.common} + received_.lane;
      if (size > capacity) fail(ErrorCode::system, "a peer's message is too long");
      inbox_.resize(std::max(inbox_.size(), size));
      in_.add(inbox_.data(), size);
      has_sizes_ = true;
    }
    // The send must finish too, since nothing would advance it once this rank is idle.
    const bool has_sent = out_.finish() && stream_->is_flushed();
    return has_sizes_ && in_.finish() && has_sent;
  }

  bool has_posted() const { return stream_->is_readable(); }
  PeerMessage peer_message() const {
    return {std::span(inbox_).first(received_.common), inbox_.data() + received_.common};
  }

 private:
  std::unique_ptr<Stream> stream_;
  Transfer out_;
  Transfer in_;
  StreamHeader sent_;
  StreamHeader received_;
  bool has_sizes_ = false;
  std::vector<std::byte> inbox_;
};

class StreamChannel final : public Channel {
 public:
  explicit StreamChannel(std::vector<std::unique_ptr<Stream>> streams)
      : Channel(
            static_cast<int>(std::find(streams.begin(), streams.end(), nullptr) - streams.begin()),
            static_cast<int>(streams.size())),
        outboxes_(2 * capacity()) {
    others_.reserve(streams.size());
    for (auto& stream : streams) {
      if (stream) others_.emplace_back(std::move(stream));
    }
  }

  std::byte* outbox() override { return outboxes_.data() + (step_ % 2 * capacity()); }

  void post(std::int64_t common_bytes, std::int64_t lane_stride,
            std::span<const std::int64_t> lane_bytes) override {
    const std::span<const std::byte> common(outbox(), common_bytes);
    const auto lane = [&](int member) -> std::span<const std::byte> {
      const std::size_t used = lane_bytes.empty() ? lane_stride : lane_bytes[member];
      return {common.data() + common_bytes + (lane_index(rank(), member) * lane_stride), used};
    };
    ++step_;
    own_ = {common, lane(rank()).data()};
    for (int distance = 1; distance < size(); ++distance) {
      const int member = (rank() + distance) % size();
      others_[peer_index(member)].post(common, lane(member));
    }
  }

  bool arrived() override {
    bool complete = true;
    for (PeerExchange& other : others_) complete &= other.is_complete(capacity());
    return complete;
  }

  bool anyone_posted() override { return std::ranges::any_of(others_, &PeerExchange::has_posted); }

  PeerMessage peer_message(int member) const override {
    return member == rank() ? own_ : others_[peer_index(member)].peer_message();
  }

 private:
  int peer_index(int member) const { return member > rank() ? member - 1 : member; }

  LocalBuffer outboxes_;
  std::vector<PeerExchange> others_;
  PeerMessage own_;
  std::int64_t step_ = 0;
};

}  // namespace

std::unique_ptr<Channel> open_stream_channel(std::vector<std::unique_ptr<Stream>> streams) {
  return std::make_unique<StreamChannel>(std::move(streams));
}

}  // namespace roundel
