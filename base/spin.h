#pragma once

namespace roundel {

/// Hints to the CPU that this is a spin loop.
inline void relax_cpu() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace roundel
