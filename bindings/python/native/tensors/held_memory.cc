#include "tensors/held_memory.h"

#include <atomic>
#include <mutex>

namespace roundel::python {
namespace {

std::mutex abandoned_mutex;
std::atomic<bool> has_abandoned = false;

// Never destroyed by C++, since it holds Python objects.
std::vector<HeldMemory>& abandoned() {
  static auto& list = *new std::vector<HeldMemory>;
  return list;
}

}  // namespace

void HeldMemory::abandon(HeldMemory&& memory) {
  const std::scoped_lock lock(abandoned_mutex);
  abandoned().push_back(std::move(memory));
  has_abandoned = true;
}

void HeldMemory::release_abandoned() {
  if (!has_abandoned) return;
  // Destroyed after the lock is released, since freeing a tensor can run Python code.
  std::vector<HeldMemory> garbage;
  const std::scoped_lock lock(abandoned_mutex);
  garbage.swap(abandoned());
  has_abandoned = false;
}

}  // namespace roundel::python
