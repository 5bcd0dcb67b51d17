// Sends and receives that progress and are awaited together, like the requests of one MPI_Waitall.
#pragma once

#include <deque>
#include <vector>

#include "base/task.h"
#include "collectives/sequence.h"
#include "transports/transfer.h"

namespace roundel {

/// It may hold at most one transfer for each stream and direction.
class TransferGroup {
 public:
  Transfer& send(Stream& stream) {
    return transfers_.emplace_back(stream, Transfer::Direction::out);
  }
  Transfer& receive(Stream& stream) {
    return transfers_.emplace_back(stream, Transfer::Direction::in);
  }

  /// Large pieces are sent from and received into the tensors directly. The rest go through
  /// `staging`, which must have room for the whole range.
  void send(Stream& stream, const SequenceRange& from, std::byte* staging);
  void receive(Stream& stream, const SequenceRange& into, std::byte* staging);

  /// Makes progress without waiting. Returns whether any byte moved.
  bool advance();
  /// Waits for all transfers. The group is then empty, and can be used again.
  Task<> complete();

 private:
  std::deque<Transfer> transfers_;
  std::vector<std::pair<SequenceRange, const std::byte*>> to_unpack_;
};

}  // namespace roundel
