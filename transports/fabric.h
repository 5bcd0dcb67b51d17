// What carries bytes between hosts: TCP, verbs or MPI. No call blocks, and one thread calls at a
// time.
#pragma once

#include <poll.h>
#include <sys/uio.h>

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

namespace roundel {

/// Ordered bytes, in both directions, between this rank and one other. It behaves like a
/// non-blocking socket: it touches the caller's memory only during a call, holds a bounded amount,
/// and when it is full, no other stream is held up.
///
/// A peer that is gone merely falls silent, since the `HeartbeatMonitor` knows better why. A fault
/// of the fabric itself is thrown.
class Stream {
 public:
  Stream() = default;
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  virtual ~Stream() = default;

  /// Both move as many bytes as they can now, and return how many. No part is empty.
  virtual std::size_t write(std::span<const iovec> parts) = 0;
  virtual std::size_t read(std::span<const iovec> parts) = 0;
  /// Whether `read` would return something.
  virtual bool is_readable() = 0;
  /// Whether all that was written will arrive with no further call here, even if this rank exits.
  virtual bool is_flushed() = 0;
};

class Fabric {
 public:
  static constexpr int kTagLimit = 1 << 23;
  /// The highest tags serve start-up. Verbs may start twice, and takes a TCP stream each time.
  static constexpr int kMeasurementTag = kTagLimit - 1;
  static constexpr int kVerbsTrialTag = kTagLimit - 2;
  static constexpr int kVerbsSidebandTag = kTagLimit - 3;
  static constexpr int kSecondVerbsSidebandTag = kTagLimit - 4;

  Fabric() = default;
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;
  virtual ~Fabric() = default;

  /// Each side opens a tag once, at a time of its own. Streams are destroyed before their fabric.
  virtual std::unique_ptr<Stream> open(int peer, int tag) = 0;
  /// Called before a sleep. Adds descriptors of which one is ready as soon as any call that came
  /// up short since the last sleep could get further. Returns false if it has to be polled instead.
  virtual bool prepare_to_sleep(std::vector<pollfd>& watched) = 0;
};

}  // namespace roundel
