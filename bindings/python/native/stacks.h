#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <future>
#include <mutex>
#include <string>

namespace roundel::python {

/// Says where Python's threads are, whatever they are doing.
///
/// Frames are safe to read only while nobody changes them. So a new thread takes the GIL and has
/// `faulthandler` write them. If it does not get the GIL, the holder is inside one long call, and
/// `faulthandler`'s signal handler writes them without it. Should that call return just then, its
/// thread runs only until it next offers the GIL, which the new thread then keeps until the end.
class PythonStacks {
 public:
  /// The first call needs the GIL.
  static PythonStacks& instance();

  /// For a thread that does not hold the GIL. The main thread's stack comes first.
  std::string describe();
  /// Returns once no thread is waiting for the GIL, which none may do when the interpreter ends.
  void finish();

 private:
  PythonStacks();
  void write_with_gil();
  void write_without_gil();
  std::string take_text() const;

  int process_ = getpid();
  int file_;
  int signal_;
  std::mutex mutex_;
  /// Held while frames are being written.
  std::mutex writing_;
  std::future<void> writer_;
};

}  // namespace roundel::python
