#pragma once

#ifdef __SSE__
#include <xmmintrin.h>
#endif

namespace roundel {

/// Any thread may do the arithmetic, so its result must not follow one that flushes denormals.
class StandardFloatMode {
#ifdef __SSE__
 public:
  StandardFloatMode() {
    if ((saved_ & kModeBits) != 0) _mm_setcsr(saved_ & ~kModeBits);
  }
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;
  ~StandardFloatMode() {
    if ((saved_ & kModeBits) != 0) _mm_setcsr(saved_);
  }

 private:
  static constexpr unsigned kModeBits = 0xe040;  // Flush to zero, rounding, denormals are zero
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace roundel
