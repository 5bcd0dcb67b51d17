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

/// An ordered, bidirectional byte stream between this rank and one peer. It behaves like a
/// non-blocking socket: it accesses the caller's memory only during a call, it buffers a bounded
/// amount, and a full stream does not block any other.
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
  /// Whether `read` would return any bytes.
  virtual bool is_readable() = 0;
  /// Whether everything written will be delivered without further calls, even if this rank exits.
  virtual bool is_flushed() = 0;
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

  /// Both ranks open the same tag once, in any order. Streams are destroyed before their fabric.
  virtual std::unique_ptr<Stream> open(int peer, int tag) = 0;
  /// Called before the rank sleeps. Appends descriptors, one of which must become ready as soon as
  /// any call that was incomplete since the last sleep can make progress. Returns false if the
  /// fabric has to be polled instead.
  virtual bool prepare_to_sleep(std::vector<pollfd>& watched) = 0;
};

}  // namespace roundel
