#include "transports/verbs/connection.h"

#include <arpa/inet.h>

#include "base/errors.h"

namespace roundel::verbs {
namespace {

/// A connection also breaks when its peer exits. Wait this long before throwing, so that the
/// heartbeat monitor can report the real cause.
constexpr Seconds kGrace{5};
/// A writer that waits for slots has no send in flight, so it sends probes to detect a broken link.
constexpr Seconds kProbeInterval{2};

}  // namespace

Connection::Connection(Adapter& adapter, int peer, std::unique_ptr<Stream> sideband)
    : port_(adapter.port()),
      peer_(peer),
      queue_pair_(adapter),
      window_(adapter.take_window()),
      handshake_(std::move(sideband), queue_pair_.endpoint(window_)),
      inbox_(peer, window_) {}

void Connection::advance_handshake() {
  if (is_established()) return;
  handshake_.advance([&](std::string_view bytes) {
    const Endpoint remote = Endpoint::decode(bytes, port_, peer_);
    try {
      queue_pair_.connect(remote);
    } catch (const Error& error) {
      fail(error.code(),
           "{}. Can that port reach rank {}? ROUNDEL_RDMA_DEVICE and ROUNDEL_RDMA_GID_INDEX choose "
           "another port or address",
           error.what(), peer_);
    }
    outbox_.emplace(peer_, remote.slot_bytes);
  });
}

void Connection::complete(const ibv_wc& completion) {
  if (completion.wr_id != Adapter::kReceiveId || completion.status != IBV_WC_SUCCESS) {
    queue_pair_.complete(completion);
  } else {
    if ((completion.wc_flags & IBV_WC_WITH_IMM) == 0 || !outbox_) fail_protocol(peer_);
    const Notice notice = Notice::decode(ntohl(completion.imm_data));
    if (notice.kind == Notice::Kind::frame) {
      inbox_.accept(notice, completion.byte_len);
    } else {
      outbox_->accept(notice);
    }
  }
  send_notices();
}

Outbox::Room Connection::find_room(int tag, std::size_t wanted) const {
  if (!is_open()) return {};
  Outbox::Room room = outbox_->find_room(tag, wanted);
  room.bytes = queue_pair_.frame_room(room.bytes);
  return room;
}

std::optional<std::uint64_t> Connection::write_frame(int tag, IovecCursor& parts) {
  const Outbox::Room room = find_room(tag, parts.left());
  if (room.bytes == 0) return std::nullopt;
  next_probe_.reset();
  last_frame_ = queue_pair_.send_frame(outbox_->fill(tag, room), parts, room.bytes);
  return last_frame_;
}

void Connection::read(int tag, IovecCursor& parts) {
  // Slots are returned after each frame, so that the peer refills them while the rest is copied.
  while (parts.left() > 0 && inbox_.read_frame(tag, parts)) send_notices();
}

void Connection::free_slots_for_peer() {
  inbox_.park_if_full();
  send_notices();
}

void Connection::send_notices() {
  while (queue_pair_.can_send_notice()) {
    const std::optional<Notice> notice = inbox_.take_notice();
    if (!notice) return;
    queue_pair_.send_notice(*notice);
  }
}

// Losing only a notice is harmless here: the peer has exited after its last frame, or will report
// the error itself.
bool Connection::failure_matters(Need need) const {
  return queue_pair_.has_failed() && (need == Need::to_send || !has_delivered(last_frame_));
}

void Connection::check(Need need) {
  if (failure_matters(need)) {
    if (!end_of_grace_) end_of_grace_ = after(kGrace);
    if (Clock::now() < *end_of_grace_) return;
    fail(ErrorCode::system,
         "the RDMA connection to rank {} through {} failed: {}. Check the cables and switches "
         "between them, or set ROUNDEL_TRANSPORT=tcp",
         peer_, port_.name(), queue_pair_.failure());
  }
  if (need == Need::to_receive || !is_open()) return;
  if (next_probe_ && Clock::now() < *next_probe_) return;
  if (next_probe_) queue_pair_.probe();
  next_probe_ = after(kProbeInterval);
}

Clock::time_point Connection::next_check(Need need) const {
  if (failure_matters(need)) return end_of_grace_.value_or(Clock::time_point{});
  if (need == Need::to_receive || !is_open()) return Clock::time_point::max();
  return next_probe_.value_or(after(kProbeInterval));
}

}  // namespace roundel::verbs
