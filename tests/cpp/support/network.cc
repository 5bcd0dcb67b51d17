#include "support/network.h"

#include <utility>

#include "roundel/error.h"
#include "transports/iovecs.h"

namespace roundel::test {

class Network::MemoryStream final : public Stream {
 public:
  MemoryStream(Network& network, int rank, int peer, int tag)
      : network_(network),
        rank_(rank),
        out_(network.routes_[{rank, peer, tag}]),
        in_(network.routes_[{peer, rank, tag}]),
        bytes_sent_(network.bytes_sent_[{rank, peer}]) {}

  ~MemoryStream() override {
    const std::scoped_lock lock(network_.mutex_);
    out_.erase(std::ranges::find_if(out_, &Packet::needs_sender), out_.end());
  }

  std::size_t write(std::span<const iovec> parts) override {
    const auto lock = enter();
    if (network_.swallowed_.contains(rank_)) return total_bytes(parts);
    if (out_.size() >= kMaxPackets) return 0;
    const std::size_t total = total_bytes(parts);
    Packet& packet = out_.emplace_back();
    packet.bytes.resize(draw(4) == 0 ? 1 + draw(total) : total);
    packet.polls_left = draw(draw(16) == 0 ? 12 : 2);
    packet.needs_sender = draw(4) == 0;
    copy_from_parts(parts, 0, packet.bytes);
    bytes_sent_ += std::ssize(packet.bytes);
    return packet.bytes.size();
  }

  std::size_t read(std::span<const iovec> parts) override {
    const auto lock = enter();
    if (!has_packet()) return 0;
    Packet& packet = in_.front();
    const std::size_t size = std::min(total_bytes(parts), packet.bytes.size() - packet.taken);
    copy_to_parts(std::span(packet.bytes).subspan(packet.taken, size), parts, 0);
    packet.taken += size;
    if (packet.taken == packet.bytes.size()) in_.pop_front();
    return size;
  }

  bool is_readable() override {
    const auto lock = enter();
    return has_packet();
  }

  bool is_flushed() override {
    const auto lock = enter();
    return std::ranges::none_of(out_, &Packet::needs_sender);
  }

 private:
  static constexpr std::size_t kMaxPackets = 2;

  std::size_t draw(std::size_t choices) { return network_.random_() % choices; }

  bool has_packet() {
    if (in_.empty()) return false;
    std::uint32_t& polls_left = in_.front().polls_left;
    return std::exchange(polls_left, std::max(polls_left, 1U) - 1) == 0;
  }

  std::unique_lock<std::mutex> enter() {
    std::unique_lock lock(network_.mutex_);
    if (network_.cut_.contains(rank_)) throw Error(ErrorCode::system, "the cable is cut");
    return lock;
  }

  Network& network_;
  int rank_;
  Route& out_;
  Route& in_;
  std::int64_t& bytes_sent_;
};

class Network::Endpoint final : public Fabric {
 public:
  Endpoint(Network& network, int rank) : network_(network), rank_(rank) {}

  std::unique_ptr<Stream> open(int peer, int tag) override {
    const std::scoped_lock lock(network_.mutex_);
    return std::make_unique<MemoryStream>(network_, rank_, peer, tag);
  }
  bool prepare_to_sleep(std::vector<pollfd>& /*watched*/) override { return false; }

 private:
  Network& network_;
  int rank_;
};

std::unique_ptr<Fabric> Network::fabric(int rank) {
  return std::make_unique<Endpoint>(*this, rank);
}

void Network::cut(int rank) {
  const std::scoped_lock lock(mutex_);
  cut_.insert(rank);
}

void Network::swallow(int rank) {
  const std::scoped_lock lock(mutex_);
  swallowed_.insert(rank);
}

std::int64_t Network::bytes_sent(int from, int to) {
  const std::scoped_lock lock(mutex_);
  return bytes_sent_[{from, to}];
}

}  // namespace roundel::test
