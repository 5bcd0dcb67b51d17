#pragma once

#include <optional>

#include "base/clock.h"
#include "transports/verbs/handshake.h"
#include "transports/verbs/inbox.h"
#include "transports/verbs/outbox.h"
#include "transports/verbs/queue_pair.h"

namespace roundel::verbs {

/// The RDMA connection to one peer, which multiplexes all streams to that peer.
class Connection {
 public:
  enum class Need : std::uint8_t { to_receive, to_send };

  Connection(Adapter& adapter, int peer, std::unique_ptr<Stream> sideband);

  std::uint32_t queue_pair_number() const { return queue_pair_.number(); }
  bool is_established() const { return handshake_.is_done(); }
  void advance_handshake();
  void complete(const ibv_wc& completion);

  bool can_write(int tag, std::size_t wanted) const { return find_room(tag, wanted).bytes > 0; }
  /// Sends one frame if there is room, and returns its number.
  std::optional<std::uint64_t> write_frame(int tag, IovecCursor& parts);
  bool has_delivered(std::uint64_t frame) const { return queue_pair_.has_delivered(frame); }

  bool is_readable(int tag) const { return inbox_.is_readable(tag); }
  void read(int tag, IovecCursor& parts);
  void close(int tag) { inbox_.close(tag); }
  /// Call this when a stream has nothing to read. It frees slots so that the peer can send to it.
  void free_slots_for_peer();

  /// Call this when a stream made no progress. It throws if the connection is broken and has been
  /// needed for longer than a grace period.
  void check(Need need);
  /// When `check` has to be called again, even if nothing completes.
  Clock::time_point next_check(Need need) const;

 private:
  Outbox::Room find_room(int tag, std::size_t wanted) const;
  bool is_open() const { return outbox_ && handshake_.peer_is_ready(); }
  void send_notices();
  bool failure_matters(Need need) const;

  const Port& port_;
  int peer_;
  QueuePair queue_pair_;
  std::span<const char> window_;
  Handshake handshake_;
  Inbox inbox_;
  /// Created once the peer's endpoint is known.
  std::optional<Outbox> outbox_;
  std::uint64_t last_frame_ = 0;
  std::optional<Clock::time_point> next_probe_;
  std::optional<Clock::time_point> end_of_grace_;
};

}  // namespace roundel::verbs
