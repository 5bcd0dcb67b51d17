// Pins the floating-point mode during a kernel. Any thread may run a reduction, and the result must
// not change if that thread flushes denormals or rounds differently.
#pragma once

#include <cstdint>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

namespace roundel {

/// Sets the IEEE default mode for its lifetime.
class StandardFloatMode {
 public:
  StandardFloatMode() {
    if ((saved_ & kModeBits) != 0) set_mode(saved_ & ~kModeBits);
  }
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;
  ~StandardFloatMode() {
    if ((saved_ & kModeBits) != 0) set_mode(saved_);
  }

 private:
#if defined(__SSE__)
  static constexpr std::uint64_t kModeBits = 0xe040;  // Flush to zero, rounding, denormals are zero
  static std::uint64_t get_mode() { return _mm_getcsr(); }
  static void set_mode(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kModeBits =
      0x1c80000;  // Flush to zero, rounding, the same for fp16
  static std::uint64_t get_mode() {
    std::uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set_mode(std::uint64_t mode) {
    asm volatile("msr fpcr, %0" : : "r"(mode) : "memory");
  }
#else
#error "Roundel knows the floating-point modes of x86-64 and aarch64 only"
#endif

  std::uint64_t saved_ = get_mode();
};

}  // namespace roundel
