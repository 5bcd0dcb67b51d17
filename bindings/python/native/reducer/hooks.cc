#include "reducer/hooks.h"

#include "reducer/torch_calls.h"

namespace roundel::python {
namespace {

/// The parameter's attribute, which also serves as the hook's key in it.
nb::handle before_hooks_attribute() {
  static const nb::handle name = PyUnicode_InternFromString("_backward_hooks");
  return name;
}

}  // namespace

ParameterHooks::ParameterHooks(nb::handle parameter, nb::object before, nb::object after)
    : parameter_(parameter),
      before_(std::move(before)),
      before_hooks_(nb::module_::import_("collections").attr("OrderedDict")()),
      after_(std::move(after)) {
  before_hooks_[before_hooks_attribute()] = before_;
  install_pre_hook();
}

void ParameterHooks::install_pre_hook() {
  const nb::object hooks = nb::getattr(parameter_, before_hooks_attribute());
  is_before_alone_ = hooks.is_none() || hooks.is(before_hooks_);
  if (hooks.is_none()) nb::setattr(parameter_, before_hooks_attribute(), before_hooks_);
  if (!is_before_alone_) hooks[before_hooks_attribute()] = before_;
}

// Autograd calls into Python even for an empty dictionary, so the whole dictionary is removed.
void ParameterHooks::remove_pre_hook() {
  if (is_before_alone_ && PyDict_Size(before_hooks_.ptr()) == 1) {
    nb::setattr(parameter_, before_hooks_attribute(), nb::none());
  }
}

void ParameterHooks::install_post_hook(nb::handle add) {
  if (after_handle_.is_valid()) return;
  after_handle_ = add(parameter_, after_);
  after_hooks_ = after_handle_.attr("hooks_dict_ref")();
}

// Autograd goes by the order of insertion, even after an OrderedDict's `move_to_end`.
void ParameterHooks::run_after_the_programs_hooks() {
  if (!has_later_hooks()) return;
  const nb::object key = after_handle_.attr("id");
  after_hooks_[key] = after_hooks_.attr("pop")(key);
}

void ParameterHooks::remove() {
  const nb::object hooks = nb::getattr(parameter_, before_hooks_attribute());
  if (!hooks.is_none()) hooks.attr("pop")(before_hooks_attribute(), nb::none());
  if (after_handle_.is_valid()) after_handle_.attr("remove")();
  *this = {};
}

void ParameterHooks::remember(nb::object gradient) {
  seen_ = std::move(gradient);
  if (seen_.is_valid()) seen_version_ = version_of(seen_);
}

bool ParameterHooks::has_changed(nb::handle gradient) const {
  return gradient.is_valid() && (!gradient.is(seen_) || version_of(gradient) != seen_version_);
}

}  // namespace roundel::python
