// What two ranks say to each other.
//
// Each gives the other a *window* of registered memory, divided into *slots*. A *frame* is some
// bytes of one stream, written into neighbouring slots. A *notice* is a message's 32 bits of
// immediate data: it announces a frame, or gives slots back. A stream holds fewer than half of the
// slots. If several unread streams fill them all, the receiver *parks* their frames on its heap.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "transports/verbs/ports.h"

namespace roundel::verbs {

inline constexpr int kSlots = 16;
inline constexpr int kSlotsPerStream = 7;
inline constexpr std::uint32_t kAllSlots = (1U << kSlots) - 1;
inline constexpr std::size_t kSmallestSlot = 64;
inline constexpr std::size_t kLargestFrame = 64 << 10;

/// All the windows of a rank together, and the most peers that they suffice for.
inline constexpr std::size_t kWindowBytes = 3 << 20;
inline constexpr int kPeerLimit = 1024;

/// Neighbouring bits of a mask.
struct Run {
  int first = 0;
  int count = 0;

  std::uint64_t mask() const { return ((std::uint64_t{1} << count) - 1) << first; }
};

/// The first run of `wanted` set bits, or else the longest.
inline Run find_run(std::uint64_t bits, int wanted) {
  if (bits == 0 || wanted <= 0) return {};
  int count = 1;
  for (; count < wanted && (bits & bits >> 1) != 0; ++count) bits &= bits >> 1;
  return {std::countr_zero(bits), count};
}

inline int units_for(std::size_t bytes, std::size_t unit) {
  return static_cast<int>((bytes + unit - 1) / unit);
}

struct Notice {
  enum class Kind : std::uint8_t {
    frame,    ///< A frame of `tag` begins at slot `value`.
    read,     ///< The slots in the mask `value` are free, and their frames have been read.
    parked,   ///< Those slots are free, but their frames still count against their streams.
    drained,  ///< A parked frame of `tag`, which took `value` slots, has been read.
  };

  static Notice decode(std::uint32_t bits);
  std::uint32_t encode() const;

  Kind kind = Kind::frame;
  int tag = 0;
  std::uint32_t value = 0;
};

/// What a rank has to know to write to another. It crosses the sideband as it is.
struct Endpoint {
  static constexpr std::uint16_t kVersion = 1;
  /// Queue pairs and packets have numbers of 24 bits.
  static constexpr std::uint32_t kNumberLimit = 1 << 24;

  /// Throws unless the bytes are an endpoint that `port` can connect to.
  static Endpoint decode(std::string_view bytes, const Port& port, int peer);

  std::uint16_t version = kVersion;
  std::uint16_t is_infiniband = 0;
  std::uint16_t lid = 0;
  std::uint16_t mtu = 0;
  std::uint32_t queue_pair = 0;
  std::uint32_t first_packet = 0;
  std::uint64_t window = 0;
  std::uint32_t key = 0;
  std::uint32_t slot_bytes = 0;
  GidBytes gid{};
};

/// The size of the slots for a rank's next peer, when `peers` others have taken `taken` bytes.
/// The expected peers get equal shares, later ones less and less, and all up to the limit some.
std::size_t next_slot_bytes(int peers, std::size_t taken, int expected_peers);

[[noreturn]] void fail_protocol(int peer);

}  // namespace roundel::verbs
