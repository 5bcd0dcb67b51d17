#include "collectives/hierarchical/transfer_group.h"

namespace roundel {
namespace {

/// Below this, a copy is cheaper than one more entry in a scatter-gather list.
constexpr std::int64_t kInPlaceBytes = 2 << 10;

/// Adds a range to a transfer. Calls `pack(part, memory)` for each part that goes through
/// `staging`.
template <class Pack>
void lay_out(Transfer& transfer, const SequenceRange& range, std::byte* staging, Pack pack) {
  const Sequence& sequence = *range.sequence;
  const auto visit = [&](const Piece& piece, std::int64_t position, std::int64_t count) {
    std::byte* memory = sequence.address(piece, position);
    if (memory == nullptr || (sequence.bytes(count) < kInPlaceBytes && count < range.count)) {
      memory = staging + sequence.bytes(position - range.start);
      pack(SequenceRange{&sequence, position, count}, memory);
    }
    transfer.add(memory, sequence.bytes(count));
  };
  sequence.for_each(range.start, range.count, visit);
}

}  // namespace

void TransferGroup::send(Stream& stream, const SequenceRange& from, std::byte* staging) {
  lay_out(send(stream), from, staging,
          [](const SequenceRange& part, std::byte* to) { part.read(to); });
}

void TransferGroup::receive(Stream& stream, const SequenceRange& into, std::byte* staging) {
  lay_out(receive(stream), into, staging, [this](const SequenceRange& part, std::byte* from) {
    to_unpack_.emplace_back(part, from);
  });
}

bool TransferGroup::advance() {
  bool moved = false;
  for (Transfer& transfer : transfers_) moved |= transfer.advance();
  return moved;
}

Task<> TransferGroup::complete() {
  while (!std::ranges::all_of(transfers_, &Transfer::is_done)) {
    co_await until([this] { return advance(); });
  }
  for (const auto& [part, from] : to_unpack_) part.write(from);
  transfers_.clear();
  to_unpack_.clear();
}

}  // namespace roundel
