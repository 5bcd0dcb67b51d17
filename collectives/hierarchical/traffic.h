#pragma once

#include <deque>
#include <vector>

#include "base/task.h"
#include "collectives/sequence.h"
#include "transports/transfer.h"

namespace roundel {

/// Transfers that advance together, at most one for each stream and direction.
class Traffic {
 public:
  Transfer& send(Stream& stream) {
    return transfers_.emplace_back(stream, Transfer::Direction::out);
  }
  Transfer& receive(Stream& stream) {
    return transfers_.emplace_back(stream, Transfer::Direction::in);
  }

  /// Large pieces travel straight from and to their tensors. The rest are packed in `staging`,
  /// which has room for the whole stretch.
  void send(Stream& stream, const Stretch& from, std::byte* staging);
  void receive(Stream& stream, const Stretch& into, std::byte* staging);

  /// Says whether any byte moved.
  bool advance();
  /// Afterwards it is empty, and can be used again.
  Task<> complete();

 private:
  std::deque<Transfer> transfers_;
  std::vector<std::pair<Stretch, const std::byte*>> to_unpack_;
};

}  // namespace roundel
