#pragma once

namespace roundel {

/// While one exists, a SIGTERM that would end the process is delayed for a moment, so that the
/// flight recorder can be dumped. If the program sets its own handler, earlier or later, this has
/// no effect.
class SigtermWatch {
 public:
  SigtermWatch();
  SigtermWatch(const SigtermWatch&) = delete;
  SigtermWatch& operator=(const SigtermWatch&) = delete;
  ~SigtermWatch() { release(); }

  /// Lets other code that handles SIGTERM treat this class's handler as the default action.
  static bool is_own_handler(void (*handler)(int));

  /// Whether SIGTERM has arrived, and the process is waiting for `release` before it ends.
  bool is_awaited() const;
  void release();

 private:
  bool is_released_ = false;
};

}  // namespace roundel
