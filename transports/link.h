#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

namespace roundel {

/// Tagged messages between two ranks of the job. Messages with one sender, receiver and tag keep
/// their order. No call blocks, and only one thread calls at a time.
class Link {
 public:
  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  /// Holds `owner` for as long as it needs the bytes.
  virtual void send(int peer, int tag, std::span<const std::byte> bytes,
                    std::shared_ptr<const void> owner) = 0;
  /// Puts the next message in `into` and returns true, if all of it is here.
  virtual bool receive(int peer, int tag, std::vector<std::byte>& into) = 0;
  /// Advances the sends, and lets go of the owners of those that are done.
  virtual void progress() = 0;
};

}  // namespace roundel
