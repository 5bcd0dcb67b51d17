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
  bool is_empty() const { return size_ == 0; }
  bool is_about_to_grow() const { return 2 * size_ == slots_.size(); }
  std::size_t capacity() const { return slots_.size(); }

  std::int64_t add(Value&& value) {
    if (is_about_to_grow()) grow();
    ++last_id_;
    while (slot(last_id_).value) ++last_id_;
    slot(last_id_).id = last_id_;
    slot(last_id_).value.emplace(std::move(value));
    ++size_;
    return last_id_;
  }

  /// Null for an unknown id. The pointer lasts until the table changes.
  Value* find(std::int64_t id) {
    Slot& found = slot(id);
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

  template <class Condition>
  std::vector<std::int64_t> ids_where(Condition holds) const {
    std::vector<std::int64_t> ids;
    for (const Slot& each : slots_) {
      if (each.value && holds(*each.value)) ids.push_back(each.id);
    }
    return ids;
  }

  void grow() {
    // Ids that differ in their low bits still do with one more.
    for (Slot& old : std::exchange(slots_, std::vector<Slot>(2 * slots_.size()))) {
      if (old.value) slot(old.id) = std::move(old);
    }
  }

 private:
  struct Slot {
    std::int64_t id = 0;
    std::optional<Value> value;
  };

  Slot& slot(std::int64_t id) { return slots_[id & (slots_.size() - 1)]; }

  std::vector<Slot> slots_ = std::vector<Slot>(16);  // Always a power of two.
  std::size_t size_ = 0;
  /// Shared, so that a handle from before a shutdown never names a later operation. It starts
  /// above the small integers, of which Python has one object for the whole process.
  static inline std::int64_t last_id_ = 1024;
};

}  // namespace roundel::python
