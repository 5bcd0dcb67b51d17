#pragma once

namespace roundel {

/// Tells the core that this is a loop that only waits.
inline void relax_cpu() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace roundel
