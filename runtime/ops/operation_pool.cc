#include "runtime/ops/operation_pool.h"

#include <array>
#include <atomic>
#include <cstddef>
#include <utility>

#include "base/prefetch.h"

namespace roundel {
namespace {

/// Room for an operation with its reference counts, and the buffers that the last one left.
struct Berth {
  Berth* next = nullptr;
  std::vector<Operand> operands;
  std::string name;
  alignas(Operation) std::array<std::byte, sizeof(Operation) + 32> memory;
};

/// The vacant berths. A thread that finds it busy turns to the heap instead of waiting, so a child
/// that was forked at such a moment cannot hang. It has no destructor, as handles may be static.
class BerthPool {
 public:
  Berth* take() {
    Berth* berth = nullptr;
    unless_busy([&] {
      if (first_ == nullptr) return;
      berth = std::exchange(first_, first_->next);
      --size_;
      // Thousands of them do not fit a core's cache, and the next is wanted a microsecond later.
      if (first_ != nullptr) prefetch_for_writing(*first_);
    });
    return berth != nullptr ? berth : new Berth;
  }

  void give_back(Berth* berth) {
    unless_busy([&] {
      if (size_ == kMostBerths) return;
      berth->next = first_;
      first_ = std::exchange(berth, nullptr);
      ++size_;
    });
    delete berth;
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr int kMostBerths = 4;  // So that a use after the end is still likely to be seen.
#else
  static constexpr int kMostBerths = 32768;  // Of about 1 KiB.
#endif

  template <class Work>
  void unless_busy(Work work) {
    if (is_busy_.test_and_set(std::memory_order_acquire)) return;
    work();
    is_busy_.clear(std::memory_order_release);
  }

  std::atomic_flag is_busy_;
  Berth* first_ = nullptr;
  int size_ = 0;
};

constinit BerthPool berth_pool;

/// Lets `std::allocate_shared` put one operation in a berth.
template <class T>
struct BerthAllocator {
  using value_type = T;

  explicit BerthAllocator(Berth* vacant) : berth(vacant) {}
  template <class Other>
  explicit BerthAllocator(const BerthAllocator<Other>& other) : berth(other.berth) {}
  bool operator==(const BerthAllocator&) const = default;

  T* allocate(std::size_t /*one*/) {
    static_assert(sizeof(T) <= sizeof(Berth::memory) && alignof(T) <= alignof(Operation));
    return reinterpret_cast<T*>(berth->memory.data());
  }
  void destroy(Operation* operation) {
    berth->operands.swap(operation->request.operands);
    berth->operands.clear();
    berth->name = std::move(operation->request.name);
    std::destroy_at(operation);
  }
  void deallocate(T* /*memory*/, std::size_t /*one*/) { berth_pool.give_back(berth); }

  Berth* berth;
};

}  // namespace

std::shared_ptr<Operation> make_pooled_operation(Request&& request) {
  // A group shares the cost among its tensors, and would leave a large buffer behind.
  if (request.operands.size() > 1)
    return std::make_shared<Operation>(std::move(request), Control::none);
  std::unique_ptr<Berth> berth(berth_pool.take());
  // The request's own buffers are freed at once, while malloc can reuse them cheaply.
  std::vector<Operand> operands = std::move(berth->operands);
  for (Operand& operand : request.operands) operands.push_back(std::move(operand));
  request.operands.swap(operands);
  std::string name = std::move(berth->name);
  name = request.name;
  request.name = std::move(name);
  return std::allocate_shared<Operation>(BerthAllocator<Operation>(berth.release()),
                                         std::move(request), Control::none);
}

}  // namespace roundel
