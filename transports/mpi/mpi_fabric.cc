#include "transports/mpi/mpi_fabric.h"

#include "transports/iovecs.h"
#include "transports/mpi/calls.h"

namespace roundel {
namespace {

/// The closing message has tag 0, so the streams' tags are shifted up by one.
constexpr int kClosedTag = 0;
constexpr int kTagOffset = 1;

/// A large message starts with a round trip, whose latency is hidden by keeping several in flight.
constexpr std::size_t kMessageBytes = 256 << 10;
constexpr std::size_t kMaxMessagesInFlight = 8;
constexpr std::size_t kMaxSpareBuffers = 64;

}  // namespace

class MpiFabric::MessageStream final : public Stream {
 public:
  MessageStream(MpiFabric& fabric, int peer, int tag) : fabric_(fabric), peer_(peer), tag_(tag) {}

  ~MessageStream() override {
    for (Messages* messages : {&outgoing_, &incoming_}) {
      std::ranges::move(*messages, std::back_inserter(fabric_.orphans_));
    }
  }

  std::size_t write(std::span<const iovec> parts) override {
    retire_sent();
    const std::size_t total = total_bytes(parts);
    std::size_t done = 0;
    while (done < total && outgoing_.size() < kMaxMessagesInFlight) {
      Message& message = fabric_.add_message(outgoing_, std::min(total - done, kMessageBytes));
      copy_from_parts(parts, done, std::span(message.buffer).first(message.size));
      // While it is still connecting, MPI may report a send as complete, yet not transmit it until
      // the next MPI call. A synchronous first send prevents that.
      fabric_.send(message, peer_, tag_, std::exchange(is_new_, false) ? MPI_Issend : MPI_Isend);
      done += message.size;
    }
    fabric_.is_awaited_ |= done < total;
    return done;
  }

  std::size_t read(std::span<const iovec> parts) override {
    const std::size_t total = total_bytes(parts);
    std::size_t done = 0;
    while (done < total && has_message(total - done)) {
      const Message& message = incoming_.front();
      const std::size_t size = std::min(total - done, message.size - consumed_);
      copy_to_parts(std::span(message.buffer).subspan(consumed_, size), parts, done);
      done += size;
      consumed_ = (consumed_ + size) % message.size;
      if (consumed_ == 0) fabric_.recycle_first(incoming_);
    }
    return done;
  }

  bool is_readable() override { return has_message(1); }

  bool is_flushed() override {
    retire_sent();
    fabric_.is_awaited_ |= !outgoing_.empty();
    return outgoing_.empty();
  }

 private:
  void retire_sent() {
    while (!outgoing_.empty() && is_complete(outgoing_.front().request)) {
      fabric_.recycle_first(outgoing_);
    }
  }

  bool has_message(std::size_t wanted_bytes) {
    // A small read does not probe for further messages.
    const std::size_t ahead = wanted_bytes >= kMessageBytes / 8 ? kMaxMessagesInFlight : 1;
    while (incoming_.size() < ahead && fabric_.start_receive(incoming_, peer_, tag_)) {
    }
    const bool is_here = !incoming_.empty() && is_complete(incoming_.front().request);
    fabric_.is_awaited_ |= !is_here;
    return is_here;
  }

  MpiFabric& fabric_;
  int peer_;
  int tag_;
  bool is_new_ = true;
  Messages outgoing_;
  Messages incoming_;
  /// The bytes already read from the first incoming message.
  std::size_t consumed_ = 0;
};

MpiFabric::MpiFabric(MPI_Comm comm) : comm_(comm) {
  MPI_Comm_size(comm_, &size_);
  int* bound = nullptr;
  int has_bound = 0;
  MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&bound), &has_bound);
  highest_tag_ = *bound;
}

std::unique_ptr<Stream> MpiFabric::open(int peer, int tag) {
  if (tag + kTagOffset > highest_tag_) {
    fail(ErrorCode::unsupported, "this MPI library has no tags left for another process set");
  }
  return std::make_unique<MessageStream>(*this, peer, tag + kTagOffset);
}

bool MpiFabric::prepare_to_sleep(std::vector<pollfd>& /*watched*/) {
  if (std::exchange(is_awaited_, false)) return false;
  // This rank is waiting on another fabric. Let MPI progress, since a peer may need its pending
  // sends.
  int found = 0;
  if (!mpi_is_finalized()) {
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm_, &found, MPI_STATUS_IGNORE);
  }
  return true;
}

MpiFabric::Message& MpiFabric::add_message(Messages& to, std::size_t size) {
  Message& message = to.emplace_back();
  if (!spare_buffers_.empty()) {
    message.buffer = std::move(spare_buffers_.back());
    spare_buffers_.pop_back();
  }
  message.buffer.resize(std::max(message.buffer.size(), size));
  message.size = size;
  return message;
}

void MpiFabric::recycle_first(Messages& of) {
  if (spare_buffers_.size() < kMaxSpareBuffers) {
    spare_buffers_.push_back(std::move(of.front().buffer));
  }
  of.pop_front();
}

void MpiFabric::send(Message& message, int peer, int tag, decltype(&MPI_Isend) start) {
  check_mpi(start(message.buffer.data(), static_cast<int>(message.size), MPI_BYTE, peer, tag, comm_,
                  &message.request),
            "MPI_Isend");
}

std::optional<int> MpiFabric::start_receive(Messages& into, int peer, int tag) {
  int found = 0;
  MPI_Message probed{};
  MPI_Status status;
  check_mpi(MPI_Improbe(peer, tag, comm_, &found, &probed, &status), "MPI_Improbe");
  if (found == 0) return std::nullopt;
  int size = 0;
  MPI_Get_count(&status, MPI_BYTE, &size);
  Message& message = add_message(into, size);
  check_mpi(MPI_Imrecv(message.buffer.data(), size, MPI_BYTE, &probed, &message.request),
            "MPI_Imrecv");
  return status.MPI_TAG;
}

void MpiFabric::close() {
  if (mpi_is_finalized()) return;
  for (int peer = 0; peer < size_; ++peer) {
    send(orphans_.emplace_back(), peer, kClosedTag, MPI_Isend);
  }
}

bool MpiFabric::drain() {
  while (const std::optional<int> tag = start_receive(orphans_, MPI_ANY_SOURCE, MPI_ANY_TAG)) {
    if (tag == kClosedTag) ++closed_peers_;
  }
  for (Message& message : orphans_) is_complete(message.request);
  std::erase_if(orphans_, [](const Message& one) { return one.request == MPI_REQUEST_NULL; });
  spare_buffers_.clear();
  if (closed_peers_ < size_ || !orphans_.empty()) return false;
  MPI_Comm_free(&comm_);
  return true;
}

}  // namespace roundel
