#pragma once

namespace roundel {

/// While one exists, a SIGTERM that would end the process first gives it a moment to dump its
/// recorder. A handler of the program's own, set earlier or later, has the signal to itself.
class SigtermWatch {
 public:
  SigtermWatch();
  SigtermWatch(const SigtermWatch&) = delete;
  SigtermWatch& operator=(const SigtermWatch&) = delete;
  ~SigtermWatch() { release(); }

  /// For code that handles SIGTERM itself, to which this handler is as good as none.
  static bool is_own_handler(void (*handler)(int));

  /// Whether the process is waiting for this one's `release` to end.
  bool is_awaited() const;
  void release();

 private:
  bool is_released_ = false;
};

}  // namespace roundel
