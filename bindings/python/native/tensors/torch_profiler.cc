#include "tensors/torch_profiler.h"

#include <array>

namespace roundel::python {
namespace {

/// The parts of PyTorch that make an event. The references are never dropped.
struct Profiler {
  /// The globals of `torch.autograd.profiler`, and the name of the flag among them.
  nb::handle globals;
  nb::handle flag;
  nb::handle tensor_type;
  nb::handle enter;
  nb::handle exit;
} profiler;

}  // namespace

void prepare_profiler_events(nb::handle tensor_type) {
  const nb::module_ autograd = nb::module_::import_("torch.autograd");
  profiler = {nb::getattr(autograd.attr("profiler"), "__dict__").release(),
              PyUnicode_InternFromString("_is_profiler_enabled"), tensor_type.inc_ref(),
              nb::getattr(autograd, "_record_function_with_args_enter").release(),
              nb::getattr(autograd, "_record_function_with_args_exit").release()};
}

bool is_profiling() {
  return profiler.globals.is_valid() &&
         PyDict_GetItemWithError(profiler.globals.ptr(), profiler.flag.ptr()) == Py_True;
}

const char* ProfilerEvent::name_of(Collective collective) {
  constexpr std::array kNames{"allreduce",     "allgather", "broadcast", "alltoall",
                              "reducescatter", "barrier",   "reduce",    "gather",
                              "scatter",       "send",      "receive"};
  return kNames.at(static_cast<std::size_t>(collective));
}

void ProfilerEvent::begin(const char* name, nb::handle inputs) {
  nb::list tensors;
  for (const nb::handle input :
       nb::isinstance<nb::tuple>(inputs) ? nb::borrow<nb::tuple>(inputs) : nb::make_tuple(inputs)) {
    if (nb::isinstance(input, profiler.tensor_type)) tensors.append(input);
  }
  record_ = profiler.enter(nb::str("roundel:{}").format(name), *tensors);
}

void ProfilerEvent::end() noexcept {
  const nb::error_scope keeps_pending_error;
  if (!nb::steal(PyObject_CallFunctionObjArgs(profiler.exit.ptr(), record_.ptr(), nullptr))) {
    PyErr_WriteUnraisable(profiler.exit.ptr());
  }
}

}  // namespace roundel::python
