// The interface of a fabric, which carries bytes between hosts: TCP, verbs or MPI. No call may
// block, and calls come from one thread at a time.
#pragma once

#include <poll.h>
#include <sys/uio.h>

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

namespace roundel {

/// Long-lived memory of Roundel's own, never a user's tensor. It stays mapped while any copy of
/// `owner` exists.
struct Region {
  std::span<std::byte> bytes;
  std::shared_ptr<const void> owner;
};

/// An ordered, bidirectional byte stream between this rank and one peer. It behaves like a
/// non-blocking socket: it accesses the caller's memory only during a call, it buffers a bounded
/// amount, and a full stream does not block any other. Matched streams (`Fabric::open_matched`)
/// may also access registered memory between calls.
///
/// If the peer is lost, the stream only stops moving bytes, since the `HeartbeatMonitor` reports a
/// more precise cause. A fault of the fabric itself is thrown.
class Stream {
 public:
  Stream() = default;
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  virtual ~Stream() = default;

  /// These move as many bytes as they can without blocking, and return the count. No part is empty.
  virtual std::size_t write(std::span<const iovec> parts) = 0;
  virtual std::size_t read(std::span<const iovec> parts) = 0;
  /// Whether the peer has written bytes that have not been read.
  virtual bool is_readable() = 0;
  /// Whether everything written will be delivered without further calls, even if this rank exits.
  virtual bool is_flushed() = 0;
  /// For a matched stream: lets a message arrive in `buffer`, which lies in a region, before it is
  /// read. That `read` must name the same buffer. Earlier messages must have been read or posted.
  virtual void post_receive(const iovec& /*buffer*/) {}
};

/// Opens streams to peers, and tells the runtime which descriptors to sleep on.
class Fabric {
 public:
  static constexpr int kTagLimit = 1 << 23;
  /// The highest tags are reserved for start-up. Verbs may open twice, and needs a new TCP stream
  /// each time.
  static constexpr int kMeasurementTag = kTagLimit - 1;
  static constexpr int kVerbsTrialTag = kTagLimit - 2;
  static constexpr int kVerbsSidebandTag = kTagLimit - 3;
  static constexpr int kSecondVerbsSidebandTag = kTagLimit - 4;

  Fabric() = default;
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;
  virtual ~Fabric() = default;

  /// Whether streams can have this tag. The answer is the same on all ranks.
  virtual bool supports_tag(int /*tag*/) const { return true; }
  /// Both ranks open the same tag once, in any order. Streams are destroyed before their fabric.
  virtual std::unique_ptr<Stream> open(int peer, int tag) = 0;
  /// Like `open`, for a *matched* stream, which carries messages whose sizes both ranks know. The
  /// parts of a write or a read are one whole message, and after a short count, the caller passes
  /// the rest again. A write may not finish until the peer reads.
  ///
  /// In return, the fabric can send and receive parts that lie in a region without copying them. It
  /// counts those bytes only once it is done with them, and until then it keeps the region's owner.
  /// So the caller can still abandon a message at any moment, by destroying the stream.
  virtual std::unique_ptr<Stream> open_matched(int peer, int tag) { return open(peer, tag); }
  /// Neither fails. A fabric that cannot register a region copies its bytes instead.
  virtual void register_region(const Region& /*region*/) {}
  virtual void deregister_region(const Region& /*region*/) noexcept {}
  /// Called before the rank sleeps. Appends descriptors, one of which must become ready as soon as
  /// any call that was incomplete since the last sleep can make progress. Returns false if the
  /// fabric has to be polled instead.
  virtual bool prepare_to_sleep(std::vector<pollfd>& watched) = 0;
};

}  // namespace roundel
