#include "transports/verbs/verbs_fabric.h"

#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include <algorithm>
#include <unordered_map>

#include "base/errors.h"
#include "base/process.h"
#include "transports/verbs/connection.h"

namespace roundel::verbs {
namespace {

using Need = Connection::Need;

/// The connections of one port, and the dispatch of their completions.
class Dispatcher {
 public:
  Dispatcher(PortChoice choice, const VerbsOptions& options)
      : adapter_(std::move(choice), options),
        sideband_(*options.sideband),
        sideband_tag_(options.sideband_tag) {}

  Connection& connection_to(int peer) {
    std::unique_ptr<Connection>& connection = by_peer_[peer];
    if (!connection) {
      adapter_.read_events();  // The port's address may have changed.
      connection =
          std::make_unique<Connection>(adapter_, peer, sideband_.open(peer, sideband_tag_));
      by_queue_pair_[connection->queue_pair_number()] = connection.get();
      connecting_.push_back(connection.get());
      connection->advance_handshake();
    }
    return *connection;
  }

  void poll() {
    for (auto found = adapter_.poll(); !found.empty(); found = adapter_.poll()) {
      for (const ibv_wc& completion : found) {
        by_queue_pair_.at(completion.qp_num)->complete(completion);
      }
    }
  }

  /// Every stream call starts with this. It also advances the handshakes with other peers, or ranks
  /// that all write before they read would deadlock. That needs system calls, so it is done rarely.
  void advance(Connection& connection) {
    connection.advance_handshake();
    if (!connecting_.empty() && ++calls_ % 256 == 0) advance_all_handshakes();
    poll();
  }

  /// Returns false if the sideband has to be polled.
  bool watch_handshakes(std::vector<pollfd>& watched) {
    advance_all_handshakes();
    return connecting_.empty() || sideband_.prepare_to_sleep(watched);
  }

  void watch_completions(std::vector<pollfd>& watched) {
    watched.push_back({adapter_.read_events(), POLLIN, 0});
    watched.push_back({adapter_.arm(), POLLIN, 0});
    poll();
  }

 private:
  void advance_all_handshakes() {
    for (Connection* connection : connecting_) connection->advance_handshake();
    std::erase_if(connecting_, std::mem_fn(&Connection::is_established));
  }

  Adapter adapter_;
  Fabric& sideband_;
  int sideband_tag_;
  std::unordered_map<int, std::unique_ptr<Connection>> by_peer_;
  std::unordered_map<std::uint32_t, Connection*> by_queue_pair_;
  std::vector<Connection*> connecting_;
  unsigned calls_ = 0;
};

class VerbsStream final : public Stream {
 public:
  VerbsStream(Dispatcher& dispatcher, std::vector<VerbsStream*>& streams, int peer, int tag)
      : dispatcher_(dispatcher),
        streams_(streams),
        connection_(dispatcher.connection_to(peer)),
        tag_(tag) {
    streams_.push_back(this);
  }
  // It must not touch the adapter, since it may run in a forked child.
  ~VerbsStream() override {
    std::erase(streams_, this);
    connection_.close(tag_);
  }

  std::size_t write(std::span<const iovec> list) override {
    dispatcher_.advance(connection_);
    IovecCursor parts(list);
    const std::size_t size = parts.left();
    while (const auto frame = connection_.write_frame(tag_, parts)) last_frame_ = *frame;
    awaited_.room = parts.left();
    if (size > 0 && parts.left() == size) connection_.check(Need::to_send);
    return size - parts.left();
  }

  std::size_t read(std::span<const iovec> list) override {
    if (!is_readable()) return 0;
    IovecCursor parts(list);
    const std::size_t size = parts.left();
    connection_.read(tag_, parts);
    awaited_.bytes = parts.left() > 0;
    return size - parts.left();
  }

  bool is_readable() override {
    dispatcher_.advance(connection_);
    awaited_.bytes = !connection_.is_readable(tag_);
    if (!awaited_.bytes) return true;
    connection_.free_slots_for_peer();
    connection_.check(Need::to_receive);
    return false;
  }

  bool is_flushed() override {
    if (!connection_.has_delivered(last_frame_)) dispatcher_.advance(connection_);
    awaited_.flush = !connection_.has_delivered(last_frame_);
    if (awaited_.flush) connection_.check(Need::to_send);
    return !awaited_.flush;
  }

  bool is_awaited() const { return awaited_.bytes || awaited_.room > 0 || awaited_.flush; }

  /// When to retry the calls that were incomplete, if no completion arrives first. It clears the
  /// record of those calls.
  Clock::time_point take_wake_time() {
    const Awaited awaited = std::exchange(awaited_, {});
    if (awaited.bytes) connection_.free_slots_for_peer();
    if ((awaited.bytes && connection_.is_readable(tag_)) ||
        (awaited.room > 0 && connection_.can_write(tag_, awaited.room)) ||
        (awaited.flush && connection_.has_delivered(last_frame_))) {
      return {};
    }
    if (awaited.room > 0 || awaited.flush) return connection_.next_check(Need::to_send);
    return awaited.bytes ? connection_.next_check(Need::to_receive) : Clock::time_point::max();
  }

 private:
  struct Awaited {
    bool bytes = false;
    std::size_t room = 0;
    bool flush = false;
  };

  Dispatcher& dispatcher_;
  std::vector<VerbsStream*>& streams_;
  Connection& connection_;
  int tag_;
  std::uint64_t last_frame_ = 0;
  Awaited awaited_;
};

class VerbsFabric final : public Fabric {
 public:
  VerbsFabric(PortChoice choice, const VerbsOptions& options)
      : dispatcher_(std::make_unique<Dispatcher>(std::move(choice), options)) {}
  // A forked child shares the kernel's objects, and must not destroy them.
  ~VerbsFabric() override {
    if (getpid() != owner_) std::ignore = dispatcher_.release();
  }

  std::unique_ptr<Stream> open(int peer, int tag) override {
    return std::make_unique<VerbsStream>(*dispatcher_, streams_, peer, tag);
  }

  bool prepare_to_sleep(std::vector<pollfd>& watched) override {
    const bool can_sleep = dispatcher_->watch_handshakes(watched);
    if (std::ranges::none_of(streams_, &VerbsStream::is_awaited)) return can_sleep;
    // A completion from before arming raises no event, so each stream is checked once more.
    dispatcher_->watch_completions(watched);
    Clock::time_point wake_time = Clock::time_point::max();
    for (VerbsStream* stream : streams_) wake_time = std::min(wake_time, stream->take_wake_time());
    if (wake_time != Clock::time_point::max()) watched.push_back({alarm(wake_time), POLLIN, 0});
    return can_sleep;
  }

 private:
  int alarm(Clock::time_point time) {
    const std::int64_t delay = std::chrono::nanoseconds(time - Clock::now()).count();
    if (delay <= 0) return always_ready_.get();
    const itimerspec setting{{}, {delay / std::nano::den, delay % std::nano::den}};
    check_system(timerfd_settime(timer_.get(), 0, &setting, nullptr), "set a timer");
    return timer_.get();
  }

  pid_t owner_ = getpid();
  std::unique_ptr<Dispatcher> dispatcher_;
  std::vector<VerbsStream*> streams_;
  Descriptor always_ready_{check_system(eventfd(1, EFD_CLOEXEC), "create an eventfd")};
  Descriptor timer_{check_system(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), "create a timer")};
};

}  // namespace

std::unique_ptr<Fabric> open_fabric(PortChoice choice, const VerbsOptions& options) {
  return std::make_unique<VerbsFabric>(std::move(choice), options);
}

}  // namespace roundel::verbs
