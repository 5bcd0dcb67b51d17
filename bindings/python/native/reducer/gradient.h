#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <string>

#include "reducer/hooks.h"
#include "reducer/torch_calls.h"

namespace roundel::python {

/// One parameter's gradient, in the parts that `GradientStore` describes.
///
/// While the reducer or autograd is at work, `.grad` holds only the local part, so that nothing is
/// added to memory in flight and no result is sent twice. While the program runs, `.grad` shows the
/// reduced gradient, or else a `PendingGradient` that stands for all parts. `publish` and
/// `take_back` go from one state to the other.
struct Gradient {
  enum class Content : std::uint8_t {
    nothing,
    /// Made by backward passes since the last reduction.
    accumulated,
    /// Put there by the program, and so also local.
    assigned,
    reduced,
  };
  /// How to read a `.grad` that the program has changed.
  struct Rules {
    /// If the program has replaced this step's result, the new tensor was made from it.
    bool is_replacement_reduced;
    /// The same if it has written to the result of an earlier step.
    bool is_overwritten_reduced;
  };

  bool is_local() const { return content == Content::accumulated || content == Content::assigned; }
  bool is_awaited() const { return in_flight.is_valid() && !is_withdrawn; }
  /// Whether the program must not be given a plain `.grad`.
  bool is_unfinished() const { return content == Content::accumulated || is_awaited(); }

  /// Finds out what the program has done to `.grad`, and makes it a plain tensor again.
  void take_back(const Rules& rules);
  /// Takes a reduced part out of `.grad`.
  void set_reduced_aside();
  /// Takes the local part out of `.grad`.
  nb::object take_local();
  /// The same, for when nothing looks at `.grad` before `publish`. It is left there, as it is
  /// likely to be the result too.
  nb::object lend_local();
  /// Adds what has been reduced since the last call to the reduced part.
  void merge_incoming();
  /// Puts the parts that were set aside back, as a `PendingGradient` if the gradient is unfinished.
  void publish();
  /// After `publish`, for a finished gradient beside unfinished ones.
  void mark_finished_pending();
  void publish_placeholder(nb::object zeros);
  /// Drops the local part, and withdraws the one in flight.
  void clear_local();
  void clear_reduced();
  /// Whatever `.grad` holds has been used by a step, and is not to be reduced again.
  void mark_used();

  nb::object parameter;
  std::string name;
  int group = -1;
  /// What a `PendingGradient` tells `PendingGradient`: the policy, and the parameter's index.
  nb::object owner;
  ParameterHooks hooks;
  /// Set once it is removed, when `parameter` is a meta tensor that only keeps the shape.
  nb::object removed_from_device;

  Content content = Content::nothing;
  /// Whether `.grad` holds what the running pass has added, and the reducer knows.
  bool is_marked_ready = false;
  /// If so, whether that is dense.
  bool is_dense = false;
  /// In a weighted pass, the local part is here and not in `.grad`.
  nb::object weighted_sum;
  nb::object in_flight;
  /// Another tensor on its memory, in case a hook gives it new memory during the backward pass.
  nb::object memory_in_flight;
  /// Returns the result, if the memory in flight is not that of `in_flight`.
  nb::object decode;
  bool is_withdrawn = false;
  /// Results that have yet to be divided by the batch's weight.
  nb::object incoming;
  nb::object reduced;
  /// The `PendingGradient` in `.grad`.
  nb::object pending;

  /// A weak reference to the last result, and its version after the step that used it.
  nb::object result;
  std::int64_t used_version = kUnused;
  static constexpr std::int64_t kUnused = -1;

  /// For Horovod's rules: the passes since its last `synchronize`, and whether a result came since.
  int passes = 0;
  bool has_new_result = false;

 private:
  void put_in_grad(nb::handle gradient);
  Content classify(nb::handle gradient, const Rules& rules) const;

  /// What `lend_local` has left in `.grad`.
  nb::object lent_;
};

}  // namespace roundel::python
