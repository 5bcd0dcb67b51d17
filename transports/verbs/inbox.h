#pragma once

#include <deque>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "transports/verbs/parts.h"
#include "transports/verbs/protocol.h"

namespace roundel::verbs {

/// The frames that one peer has written into its window here, sorted by stream.
class Inbox {
 public:
  Inbox(int peer, std::span<const char> window)
      : peer_(peer), window_(window.data()), slot_bytes_(window.size() / kSlots) {}

  /// Throws if the frame breaks the protocol.
  void accept(const Notice& notice, std::size_t size);
  bool is_readable(int tag) const;
  /// Reads from the stream's first frame. Returns whether there was one.
  bool read_frame(int tag, Parts& parts);
  /// Discards the stream's frames, now and from now on.
  void close(int tag);
  /// Call it when a stream has nothing to read, since the others may be in its way.
  void park_if_full();
  /// The next notice to send. Slots are given back a few at a time, unless the peer has none.
  std::optional<Notice> take_notice();

 private:
  struct Frame {
    Run slots;
    std::span<const char> unread;
    std::vector<char> parked;
  };
  struct Lane {
    std::deque<Frame> frames;
    int slots = 0;
    bool is_closed = false;
  };

  void drop_front(int tag, Lane& lane);

  int peer_;
  const char* window_;
  std::size_t slot_bytes_;
  std::unordered_map<int, Lane> lanes_;
  std::uint32_t unread_slots_ = 0;
  /// Read, but not given back yet.
  std::uint32_t read_slots_ = 0;
  std::deque<Notice> owed_;
};

}  // namespace roundel::verbs
