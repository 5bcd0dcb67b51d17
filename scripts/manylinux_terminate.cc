// Linked into the wheels only; see use_oldest_libstdcxx in manylinux.sh.
//
// The wheels carry libstdc++'s std::exception_ptr, which calls this private function. libstdc++'s
// own would bring along a second terminate handler, which std::set_terminate could not change.

#include <cstdlib>

namespace __cxxabiv1 {

[[noreturn]] void __terminate(void (*handler)()) noexcept {
  try {
    handler();
  } catch (...) {  // A handler must not throw, or return.
  }
  std::abort();
}

}  // namespace __cxxabiv1
