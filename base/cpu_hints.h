// Hints to the CPU, for code on the hot path.
#pragma once

#include <cstddef>

namespace roundel {

/// Prefetches every cache line of an object that is about to be written.
template <class T>
void prefetch_for_writing(const T& object) {
  for (std::size_t offset = 0; offset < sizeof object; offset += 64) {
    __builtin_prefetch(reinterpret_cast<const char*>(&object) + offset, 1);
  }
}

/// Hints to the CPU that this is a spin loop.
inline void relax_cpu() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace roundel
