#include "collectives/hierarchical/traffic.h"

namespace roundel {
namespace {

/// Below this, a copy is cheaper than one more entry in a scatter-gather list.
constexpr std::int64_t kInPlaceBytes = 2 << 10;

/// Adds a stretch to a transfer, and calls `pack(part, place)` for what goes through `staging`.
template <class Pack>
void lay_out(Transfer& transfer, const Stretch& stretch, std::byte* staging, Pack pack) {
  const Sequence& sequence = *stretch.sequence;
  const auto visit = [&](const Piece& piece, std::int64_t position, std::int64_t count) {
    std::byte* place = sequence.address(piece, position);
    if (place == nullptr || (sequence.bytes(count) < kInPlaceBytes && count < stretch.count)) {
      place = staging + sequence.bytes(position - stretch.start);
      pack(Stretch{&sequence, position, count}, place);
    }
    transfer.add(place, sequence.bytes(count));
  };
  sequence.for_each(stretch.start, stretch.count, visit);
}

}  // namespace

void Traffic::send(Stream& stream, const Stretch& from, std::byte* staging) {
  lay_out(send(stream), from, staging, [](const Stretch& part, std::byte* to) { part.read(to); });
}

void Traffic::receive(Stream& stream, const Stretch& into, std::byte* staging) {
  lay_out(receive(stream), into, staging,
          [this](const Stretch& part, std::byte* from) { to_unpack_.emplace_back(part, from); });
}

bool Traffic::advance() {
  bool moved = false;
  for (Transfer& transfer : transfers_) moved |= transfer.advance();
  return moved;
}

Task<> Traffic::complete() {
  while (!std::ranges::all_of(transfers_, &Transfer::is_done)) {
    co_await until([this] { return advance(); });
  }
  for (const auto& [part, from] : to_unpack_) part.write(from);
  transfers_.clear();
  to_unpack_.clear();
}

}  // namespace roundel
