// Shows operations in torch.profiler. Every call needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include "roundel/request.h"

namespace roundel::python {

namespace nb = nanobind;

/// Call it once, when PyTorch is loaded.
void prepare_profiler_events(nb::handle tensor_type);
/// Whether PyTorch is loaded and one of its profilers is running. It costs one lookup in a dict.
bool is_profiling();

/// An event that lasts as long as this object, if a profiler is running.
class ProfilerEvent {
 public:
  /// `roundel:wait`, for the wait for an operation that started earlier.
  ProfilerEvent() {
    if (is_profiling()) begin("wait", nb::tuple());
  }
  /// `roundel:allreduce` or the like, with the shapes of `inputs`: one tensor, or a tuple of them.
  ProfilerEvent(Collective collective, nb::handle inputs) {
    if (is_profiling()) begin(name_of(collective), inputs);
  }
  ProfilerEvent(const ProfilerEvent&) = delete;
  ~ProfilerEvent() {
    if (record_.is_valid()) end();
  }

 private:
  static const char* name_of(Collective collective);
  void begin(const char* name, nb::handle inputs);
  void end() noexcept;

  nb::object record_;
};

}  // namespace roundel::python
