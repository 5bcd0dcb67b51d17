#include "collectives/sequence.h"

#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "base/hash.h"
#include "collectives/kernels/kernels.h"
#include "collectives/nan_report.h"

namespace roundel {
namespace {

/// How many scalars are cast at a time between a tensor and a narrower wire type.
constexpr std::int64_t kCastBlock = 1024;
using CastBuffer = std::array<std::byte, kCastBlock * sizeof(float)>;

std::byte* float_at(const Piece& piece, std::int64_t index) {
  return piece.data + (index * sizeof(float));
}

void load(const Piece& piece, DType scalar, std::int64_t skip, std::int64_t count, std::byte* to) {
  if (piece.layout) {
    piece.layout->gather(piece.data, piece.first + skip, count, to);
  } else if (const std::byte* from = piece.data + (skip * size_of(scalar)); from != to) {
    std::memcpy(to, from, count * size_of(scalar));
  }
}

void store(const Piece& piece, DType scalar, std::int64_t skip, std::int64_t count,
           const std::byte* from) {
  if (piece.layout) {
    piece.layout->scatter(piece.data, piece.first + skip, count, from);
  } else {
    std::memcpy(piece.data + (skip * size_of(scalar)), from, count * size_of(scalar));
  }
}

bool is_same_memory(const Piece& a, const Piece& b) {
  return a.data == b.data && a.count == b.count &&
         (a.layout && b.layout ? *a.layout == *b.layout : a.layout == b.layout);
}

}  // namespace

void Sequence::drop_repeats() {
  if (pieces_.size() < 2) return;
  // A hash table by address, with open addressing. A fused batch can have thousands of pieces.
  const int bits = static_cast<int>(std::bit_width(pieces_.size())) + 1;
  std::vector<Piece*> seen(std::size_t{1} << bits);
  for (Piece& piece : pieces_) {
    if (piece.data == nullptr) continue;
    std::size_t slot = hash_to_slot(reinterpret_cast<std::uintptr_t>(piece.data), bits);
    while (seen[slot] != nullptr && !is_same_memory(*seen[slot], piece)) {
      slot = (slot + 1) & (seen.size() - 1);
    }
    if (Piece* earlier = std::exchange(seen[slot], &piece)) earlier->data = nullptr;
  }
}

std::byte* Sequence::address(std::int64_t start, std::int64_t count) const {
  const auto piece = find(start);
  const bool within = piece != pieces_.end() && start + count <= piece->start + piece->count;
  return within ? address(*piece, start) : nullptr;
}

void Sequence::read(std::int64_t start, std::int64_t count, std::byte* to) const {
  for_each(start, count, [&](const Piece& piece, std::int64_t position, std::int64_t length) {
    if (piece.data == nullptr) return;
    std::byte* target = to + bytes(position - start);
    const std::int64_t skip = position - piece.start;
    if (scalar_ == wire_) {
      load(piece, scalar_, skip, length, target);
      return;
    }
    CastBuffer floats;
    for (std::int64_t done = 0; done < length; done += kCastBlock) {
      const std::int64_t size = std::min(kCastBlock, length - done);
      if (piece.layout) load(piece, scalar_, skip + done, size, floats.data());
      const std::byte* wide = piece.layout ? floats.data() : float_at(piece, skip + done);
      if (nan_report_ != nullptr && !all_finite(scalar_, wide, size)) {
        nan_report_->record_own(piece.operand, NonFinite::Cause::input);
      }
      narrow(wire_, wide, size, target + bytes(done));
    }
  });
}

void Sequence::write(std::int64_t start, std::int64_t count, const std::byte* from) const {
  for_each(start, count, [&](const Piece& piece, std::int64_t position, std::int64_t length) {
    if (piece.data == nullptr) return;
    const std::byte* source = from + bytes(position - start);
    const std::int64_t skip = position - piece.start;
    if (scalar_ == wire_) {
      store(piece, scalar_, skip, length, source);
      return;
    }
    if (!piece.layout) {
      widen(wire_, source, length, float_at(piece, skip));
      return;
    }
    CastBuffer floats;
    for (std::int64_t done = 0; done < length; done += kCastBlock) {
      const std::int64_t size = std::min(kCastBlock, length - done);
      widen(wire_, source + bytes(done), size, floats.data());
      store(piece, scalar_, skip + done, size, floats.data());
    }
  });
}

}  // namespace roundel
