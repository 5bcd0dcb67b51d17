#include "runtime/ops/operation_pool.h"

#include <array>
#include <atomic>
#include <cstddef>
#include <utility>

#include "base/cpu_hints.h"

namespace roundel {
namespace {

/// Storage for an operation and its reference counts, with the buffers of the previous occupant.
struct PoolSlot {
  PoolSlot* next = nullptr;
  std::vector<Operand> operands;
  std::string name;
  alignas(Operation) std::array<std::byte, sizeof(Operation) + 32> memory;
};

/// The free list of slots. A thread that finds it locked uses the heap instead of waiting, so a
/// child that was forked while it was locked cannot hang. It has no destructor, since a static
/// `Handle` may be destroyed after it.
class SlotPool {
 public:
  PoolSlot* take() {
    PoolSlot* slot = nullptr;
    unless_busy([&] {
      if (first_ == nullptr) return;
      slot = std::exchange(first_, first_->next);
      --size_;
      // Thousands of slots do not fit a core's cache, and the next is needed a microsecond later.
      if (first_ != nullptr) prefetch_for_writing(*first_);
    });
    return slot != nullptr ? slot : new PoolSlot;
  }

  void give_back(PoolSlot* slot) {
    unless_busy([&] {
      if (size_ == kMostSlots) return;
      slot->next = first_;
      first_ = std::exchange(slot, nullptr);
      ++size_;
    });
    delete slot;
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr int kMostSlots = 4;  // So that a use after free is still likely to be caught.
#else
  static constexpr int kMostSlots = 32768;  // A slot takes about 1 KiB.
#endif

  template <class Work>
  void unless_busy(Work work) {
    if (is_busy_.test_and_set(std::memory_order_acquire)) return;
    work();
    is_busy_.clear(std::memory_order_release);
  }

  std::atomic_flag is_busy_;
  PoolSlot* first_ = nullptr;
  int size_ = 0;
};

constinit SlotPool slot_pool;

/// Lets `std::allocate_shared` construct one operation in a slot.
template <class T>
struct SlotAllocator {
  using value_type = T;

  explicit SlotAllocator(PoolSlot* free_slot) : slot(free_slot) {}
  template <class Other>
  explicit SlotAllocator(const SlotAllocator<Other>& other) : slot(other.slot) {}
  bool operator==(const SlotAllocator&) const = default;

  T* allocate(std::size_t /*one*/) {
    static_assert(sizeof(T) <= sizeof(PoolSlot::memory) && alignof(T) <= alignof(Operation));
    return reinterpret_cast<T*>(slot->memory.data());
  }
  void destroy(Operation* operation) {
    slot->operands.swap(operation->request.operands);
    slot->operands.clear();
    slot->name = std::move(operation->request.name);
    std::destroy_at(operation);
  }
  void deallocate(T* /*memory*/, std::size_t /*one*/) { slot_pool.give_back(slot); }

  PoolSlot* slot;
};

}  // namespace

std::shared_ptr<Operation> make_pooled_operation(Request&& request) {
  // A group spreads the cost of malloc over its tensors, and would leave a large buffer in the
  // pool.
  if (request.operands.size() > 1)
    return std::make_shared<Operation>(std::move(request), Control::none);
  std::unique_ptr<PoolSlot> slot(slot_pool.take());
  // The request's own buffers are freed at once, while malloc can reuse them cheaply.
  std::vector<Operand> operands = std::move(slot->operands);
  for (Operand& operand : request.operands) operands.push_back(std::move(operand));
  request.operands.swap(operands);
  std::string name = std::move(slot->name);
  name = request.name;
  request.name = std::move(name);
  return std::allocate_shared<Operation>(SlotAllocator<Operation>(slot.release()),
                                         std::move(request), Control::none);
}

}  // namespace roundel
