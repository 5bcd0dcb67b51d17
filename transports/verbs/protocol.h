// The wire protocol of the verbs fabric, which uses RDMA writes with credit-based flow control.
//
// Each rank gives its peer a *window* of registered memory, divided into *slots*. A *frame* is a
// piece of one stream, written into adjacent slots. A *notice* is the 32 bits of immediate data on
// a message: it announces a frame, or returns slots to the sender. One stream may hold fewer than
// half of the slots. If several unread streams fill the window, the receiver *parks* their frames:
// it copies them to the heap, and returns the slots.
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

/// The total size of a rank's windows, and the largest number of peers that they can serve.
inline constexpr std::size_t kWindowBytes = 3 << 20;
inline constexpr int kPeerLimit = 1024;

/// A run of adjacent bits in a mask.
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

/// What a peer needs to connect and write to this rank. It is sent over the sideband as raw bytes.
struct Endpoint {
  static constexpr std::uint16_t kVersion = 1;
  /// Queue pair numbers and packet sequence numbers have 24 bits.
  static constexpr std::uint32_t kNumberLimit = 1 << 24;

  /// Throws unless the bytes are an endpoint that `port` can connect to.
  static Endpoint decode(std::string_view bytes, const Port& port, int peer);

  std::uint16_t version = kVersion;
  std::uint16_t is_infiniband = 0;
  std::uint16_t lid = 0;
  std::uint16_t mtu = 0;
  std::uint32_t queue_pair = 0;
  std::uint32_t first_psn = 0;
  std::uint64_t window = 0;
  std::uint32_t key = 0;
  std::uint32_t slot_bytes = 0;
  GidBytes gid{};
};

/// The slot size for a rank's next peer, given that `peers` earlier ones have taken `taken` bytes.
/// The expected peers get equal shares and later ones get less and less, but every peer up to the
/// limit gets a window.
std::size_t next_slot_bytes(int peers, std::size_t taken, int expected_peers);

[[noreturn]] void fail_protocol(int peer);

}  // namespace roundel::verbs
