#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <utility>

namespace roundel::python {

/// For its lifetime, ends this thread's waits with a TimeoutError once the time is up. As after
/// Ctrl-C, the operation stays in flight.
class TimeLimit {
 public:
  explicit TimeLimit(double seconds) : seconds_(seconds), outer_(std::exchange(current_, this)) {}
  TimeLimit(const TimeLimit&) = delete;
  ~TimeLimit() { current_ = outer_; }

  /// A waiting thread calls it now and then.
  static void check() {
    if (current_ == nullptr) return;
    const std::chrono::duration<double> waited = Clock::now() - current_->start_;
    if (waited.count() < current_->seconds_) return;
    const nanobind::gil_scoped_acquire acquire;
    PyErr_SetNone(PyExc_TimeoutError);
    throw nanobind::python_error();
  }

 private:
  using Clock = std::chrono::steady_clock;

  static inline thread_local const TimeLimit* current_ = nullptr;

  double seconds_;
  const TimeLimit* outer_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace roundel::python
