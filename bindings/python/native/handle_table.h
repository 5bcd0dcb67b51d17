#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace roundel::python {

/// Values under ids that it hands out: positive, rising and never used twice.
///
/// An id's low bits are its slot, and ids whose slot is taken are skipped. So nothing is hashed or
/// allocated, and a value that is never taken costs only its own slot.
template <class Value>
class HandleTable {
 public:
  std::int64_t add(Value&& value) {
    if (2 * size_ == slots_.size()) grow();
    ++last_id_;
    while (slot(last_id_).value) ++last_id_;
    slot(last_id_).id = last_id_;
    slot(last_id_).value.emplace(std::move(value));
    ++size_;
    return last_id_;
  }

  /// Null for an unknown id. The pointer lasts until the table changes.
  const Value* find(std::int64_t id) {
    const Slot& found = slot(id);
    return found.id == id && found.value ? &*found.value : nullptr;
  }

  /// The id must be known.
  Value take(std::int64_t id) {
    std::optional<Value>& kept = slot(id).value;
    Value value = std::move(kept.value());
    kept.reset();
    --size_;
    return value;
  }

  void erase(std::int64_t id) {
    if (find(id) != nullptr) take(id);
  }

 private:
  struct Slot {
    std::int64_t id = 0;
    std::optional<Value> value;
  };

  Slot& slot(std::int64_t id) { return slots_[id & (slots_.size() - 1)]; }

  // Ids that differ in their low bits still do with one more.
  void grow() {
    for (Slot& old : std::exchange(slots_, std::vector<Slot>(2 * slots_.size()))) {
      if (old.value) slot(old.id) = std::move(old);
    }
  }

  std::vector<Slot> slots_ = std::vector<Slot>(16);  // Always a power of two.
  std::size_t size_ = 0;
  /// Shared, so that a handle from before a shutdown never names a later operation.
  static inline std::int64_t last_id_ = 0;
};

}  // namespace roundel::python
