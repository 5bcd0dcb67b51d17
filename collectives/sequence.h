// Tensor fusion without a fusion buffer.
//
// A *sequence* is a virtual concatenation of *pieces* of tensors, like an iovec. An algorithm reads
// or writes a range of it, and the data moves straight from or to the tensors. Positions and counts
// are in scalars. The *scalar type* is that of the tensors. The *wire type* is the type in which
// data is sent, which is narrower if fp16 or bf16 compression is on.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/layout.h"

namespace roundel {

/// Consecutive scalars, in logical order, of one tensor.
struct Piece {
  /// The first scalar, or the base address of a strided tensor. Null if this rank has no such
  /// tensor: a read then leaves its destination as it was, and a write is dropped.
  std::byte* data = nullptr;
  std::int64_t count = 0;
  std::shared_ptr<const StridedLayout> layout{};  ///< Null if the scalars are contiguous.
  std::int64_t first = 0;                         ///< The first scalar's index in `layout`.
  std::uint32_t operand = 0;  ///< The operand's index in its batch, for error messages.
  std::int64_t start = 0;     ///< Its position in the sequence.
};

class NanReport;
struct SequenceRange;

/// `read` and `write` cast between the scalar type and the wire type.
class Sequence {
 public:
  /// Empties it, but keeps its memory.
  void reset(DType scalar, DType wire) {
    pieces_.clear();
    size_ = 0;
    scalar_ = scalar;
    wire_ = wire;
    nan_report_ = nullptr;
  }
  /// Makes `read` report NaNs and Infs before it casts. No other rank sees the original values.
  void report_to(NanReport& nan_report) { nan_report_ = &nan_report; }
  /// Leaves a gap before the piece if `alignment` asks for one.
  void append(Piece piece, std::int64_t alignment = 1) {
    if (piece.count == 0) return;
    piece.start = alignment == 1 ? size_ : round_up(size_, alignment);
    size_ = checked_add(piece.start, piece.count);
    pieces_.push_back(std::move(piece));
  }

  /// The range must have the same scalar type. Its gaps are left out.
  void append(const SequenceRange& range, std::int64_t alignment = 1);

  /// Where several pieces are the same memory, only the last will be written.
  void drop_repeats();

  std::int64_t size() const { return size_; }
  /// How many of the `limit` positions from `start` lie within the sequence.
  std::int64_t available(std::int64_t start, std::int64_t limit) const {
    return std::clamp<std::int64_t>(size_ - start, 0, limit);
  }
  DType scalar() const { return scalar_; }
  DType wire() const { return wire_; }
  std::int64_t bytes(std::int64_t count) const {
    return count * static_cast<std::int64_t>(size_of(wire_));
  }
  std::span<const Piece> pieces() const { return pieces_; }

  /// Calls `visit(piece, position, count)` for each piece's overlap with a range.
  template <class Visit>
  void for_each(std::int64_t start, std::int64_t count, Visit visit) const {
    const std::int64_t end = start + count;
    for (auto piece = find(start); count > 0 && piece != pieces_.end() && piece->start < end;
         ++piece) {
      const std::int64_t from = std::max(start, piece->start);
      visit(*piece, from, std::min(end, piece->start + piece->count) - from);
    }
  }

  /// The address of a position, or null if the piece is missing, is strided or needs a cast.
  std::byte* address(const Piece& piece, std::int64_t position) const {
    const bool usable = piece.data != nullptr && !piece.layout && scalar_ == wire_;
    return usable ? piece.data + bytes(position - piece.start) : nullptr;
  }
  /// The same for a range. It is also null if the range spans several pieces.
  std::byte* address(std::int64_t start, std::int64_t count) const;

  /// For host memory only.
  void read(std::int64_t start, std::int64_t count, std::byte* to) const;
  void write(std::int64_t start, std::int64_t count, const std::byte* from) const;

 private:
  /// The first piece that ends after `position`.
  std::vector<Piece>::const_iterator find(std::int64_t position) const {
    const auto ends_before = [&](const Piece& piece) {
      return piece.start + piece.count <= position;
    };
    // Algorithms mostly go from one piece to the next.
    for (std::size_t guess = last_found_; guess < std::min(last_found_ + 2, pieces_.size());
         ++guess) {
      if (pieces_[guess].start > position || ends_before(pieces_[guess])) continue;
      last_found_ = guess;
      return pieces_.begin() + static_cast<std::ptrdiff_t>(guess);
    }
    const auto found = std::partition_point(pieces_.begin(), pieces_.end(), ends_before);
    last_found_ = found - pieces_.begin();
    return found;
  }

  mutable std::size_t last_found_ = 0;
  std::vector<Piece> pieces_;
  std::int64_t size_ = 0;
  DType scalar_ = DType::uint8;
  DType wire_ = DType::uint8;
  NanReport* nan_report_ = nullptr;
};

/// Consecutive positions of a sequence.
struct SequenceRange {
  /// Up to `limit` positions from `start`, clamped to the end of the sequence.
  static SequenceRange of(const Sequence& sequence, std::int64_t start, std::int64_t limit) {
    return {&sequence, start, sequence.available(start, limit)};
  }

  /// Splits the range into `parts` shares of whole cache lines, and returns one. The last shares
  /// may be short or empty.
  SequenceRange share(int index, int parts) const {
    const std::int64_t size = round_up(ceil_div(count, parts), 64 / sequence->bytes(1));
    return {sequence, start + (index * size),
            std::clamp<std::int64_t>(count - (index * size), 0, size)};
  }
  void read(std::byte* to) const { sequence->read(start, count, to); }
  void write(const std::byte* from) const { sequence->write(start, count, from); }

  const Sequence* sequence;
  std::int64_t start;
  std::int64_t count;
};

inline void Sequence::append(const SequenceRange& range, std::int64_t alignment) {
  const auto add = [this, alignment](Piece piece, std::int64_t position, std::int64_t count) {
    const std::int64_t skip = position - piece.start;
    if (piece.layout) {
      piece.first += skip;
    } else if (piece.data != nullptr) {
      piece.data += skip * size_of(scalar_);
    }
    piece.count = count;
    append(std::move(piece), alignment);
  };
  range.sequence->for_each(range.start, range.count, add);
}

}  // namespace roundel
