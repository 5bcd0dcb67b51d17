#include "support/metered_network.h"

#include <sys/eventfd.h>

#include "base/errors.h"
#include "transports/interconnect.h"
#include "transports/iovecs.h"

namespace roundel::test {

MeteredNetwork::Port::Port()
    : event(check_system(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an event")) {}

class MeteredNetwork::MemoryStream final : public Stream {
 public:
  MemoryStream(MeteredNetwork& network, int rank, int peer, int tag)
      : own_(network.ports_[rank]),
        other_(network.ports_[peer]),
        usage_(Flow(tag % kFlows) == Flow::negotiation ? own_.meter.negotiation : own_.meter.data) {
    const std::scoped_lock lock(own_.mutex, other_.mutex);
    in_ = &own_.inboxes[{peer, tag}];
    out_ = &other_.inboxes[{rank, tag}];
    ++own_.meter.streams;
  }

  std::size_t write(std::span<const iovec> parts) override {
    const std::size_t size = total_bytes(parts);
    std::string message(size, '\0');
    copy_from_parts(parts, 0, std::as_writable_bytes(std::span(message)));
    const std::scoped_lock lock(own_.mutex, other_.mutex);
    out_->push_back(std::move(message));
    eventfd_write(other_.event.get(), 1);
    ++usage_.messages;
    usage_.bytes_out += static_cast<std::int64_t>(size);
    return size;
  }

  std::size_t read(std::span<const iovec> parts) override {
    const std::scoped_lock lock(own_.mutex);
    if (in_->empty()) return 0;
    const std::string& message = in_->front();
    const std::size_t size = std::min(total_bytes(parts), message.size() - taken_);
    copy_to_parts(std::as_bytes(std::span(message)).subspan(taken_, size), parts, 0);
    taken_ = (taken_ + size) % message.size();
    if (taken_ == 0) in_->pop_front();
    usage_.bytes_in += static_cast<std::int64_t>(size);
    return size;
  }

  bool is_readable() override {
    const std::scoped_lock lock(own_.mutex);
    return !in_->empty();
  }

  bool is_flushed() override { return true; }

 private:
  Port& own_;
  Port& other_;
  Usage& usage_;
  std::deque<std::string>* in_;
  std::deque<std::string>* out_;
  /// The bytes already read from the first message.
  std::size_t taken_ = 0;
};

class MeteredNetwork::Endpoint final : public Fabric {
 public:
  Endpoint(MeteredNetwork& network, int rank) : network_(network), rank_(rank) {}

  std::unique_ptr<Stream> open(int peer, int tag) override {
    return std::make_unique<MemoryStream>(network_, rank_, peer, tag);
  }

  // A pending event may come from a write after the last read, so ask to be polled in that case.
  bool prepare_to_sleep(std::vector<pollfd>& watched) override {
    const int event = network_.ports_[rank_].event.get();
    watched.push_back({event, POLLIN, 0});
    eventfd_t rings = 0;
    return eventfd_read(event, &rings) != 0;
  }

 private:
  MeteredNetwork& network_;
  int rank_;
};

std::unique_ptr<Fabric> MeteredNetwork::fabric(int rank) {
  return std::make_unique<Endpoint>(*this, rank);
}

MeteredNetwork::Reading MeteredNetwork::read_meter(int rank) {
  const std::scoped_lock lock(ports_[rank].mutex);
  Reading& meter = ports_[rank].meter;
  return std::exchange(meter, {.negotiation = {}, .data = {}, .streams = meter.streams});
}

}  // namespace roundel::test
