#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <vector>

namespace roundel::python {

namespace nb = nanobind;

/// One parameter's hooks, and what they know of the running backward pass.
///
/// Autograd takes longer to call a hook than the reducer takes for a gradient, so few are called.
/// Between passes, every parameter has a hook that runs before accumulation. The first of them lets
/// the reducer move results out of `.grad`, and takes the others off. A hook after accumulation is
/// only on the last parameter of each bucket, and checks which of its gradients have changed.
class ParameterHooks {
 public:
  ParameterHooks() = default;
  ParameterHooks(nb::handle parameter, nb::object before, nb::object after);

  bool exist() const { return before_.is_valid(); }
  void install_pre_hook();
  /// Never while it is running. It stays on beside hooks of the program's.
  void remove_pre_hook();
  /// `add(parameter, hook)` registers it, and returns its handle.
  void install_post_hook(nb::handle add);
  /// Whether a hook of the program's may run after that one, and change the gradient.
  bool has_later_hooks() const { return after_hooks_.is_valid() && nb::len(after_hooks_) > 1; }
  void run_after_the_programs_hooks();
  void remove();

  /// Notes what `.grad` holds, which may be nothing.
  void remember(nb::object gradient);
  /// Whether autograd has added to `.grad` since.
  bool has_changed(nb::handle gradient) const;

  /// The parameters to look at after this one's accumulation.
  std::vector<int> bucket;
  /// Until it is, the hook before accumulation stays on, to show the order of the gradients.
  bool is_planned = false;

 private:
  nb::handle parameter_;
  nb::object before_;
  /// What `_backward_hooks` is set to, if the program has none.
  nb::object before_hooks_;
  bool is_before_alone_ = false;
  nb::object after_;
  nb::object after_handle_;
  nb::object after_hooks_;
  nb::object seen_;
  std::int64_t seen_version_ = 0;
};

}  // namespace roundel::python
