#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "runtime/negotiation/match.h"

namespace roundel {

/// The signatures that a process set has seen, so that announcing one again takes only an id.
/// Every member makes the same changes in the same order, so their ids agree without a word.
class SignatureCache {
 public:
  struct Entry {
    std::string encoded;
    Signature signature;
    std::shared_ptr<NameQueue> queue;
    /// Whether it has been announced by id since the last sweep.
    bool came_back = false;
  };

  explicit SignatureCache(std::size_t capacity) : capacity_(capacity), sweep_at_(capacity) {}

  std::optional<std::uint32_t> find(std::string_view encoded) const;
  Entry& recall(std::uint32_t id);
  Entry& learn(std::string_view encoded);
  NameQueue& queue_of(std::uint32_t id) const { return *entries_[id]->queue; }
  /// A new name's queue lasts until the next sweep, unless a signature is learnt for it.
  const std::shared_ptr<NameQueue>& queue_named(const std::string& name);
  /// Once `capacity` new signatures have come, forgets those that are not in use. A model's tensors
  /// come back every step, so they stay; names such as "loss.4711" go.
  void sweep();

  template <class Visit>
  void for_each_queue(Visit visit) {
    for (auto& [name, queue] : queues_) visit(name, *queue);
  }

 private:
  std::size_t capacity_;
  std::size_t sweep_at_;
  /// A model's tensors come in the same order every step, so this guess mostly saves the hashing.
  mutable std::uint32_t likely_next_ = 0;
  std::vector<std::unique_ptr<Entry>> entries_;
  std::unordered_map<std::string_view, std::uint32_t> ids_;
  std::unordered_map<std::string, std::shared_ptr<NameQueue>> queues_;
};

}  // namespace roundel
