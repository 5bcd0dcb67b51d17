// Written on Python's C API, since a Python frame and nanobind's keyword dispatch together cost as
// much as the rest of a small tensor's submission.
#include "fast_allreduce.h"

#include <structmember.h>

#include <algorithm>
#include <array>
#include <cstddef>

#include "errors.h"
#include "operations.h"

namespace roundel::python {
namespace {

/// The parameters of the two functions in _in_place.py, in order.
constexpr std::array kParameters{"tensor",          "average",          "name",       "op",
                                 "prescale_factor", "postscale_factor", "process_set"};
/// By parameter, and null where the call gives none.
using Arguments = std::array<PyObject*, kParameters.size()>;
/// Interned, as are the keywords in a program's code.
Arguments parameter_names;

struct FastAllreduce {
  PyObject head;
  vectorcallfunc call;
  PyObject* attributes;
  PyObject* function;
  PyObject* everyone;
  PyObject* weak_references;
  bool waits;
};

FastAllreduce& fields_of(PyObject* self) { return *reinterpret_cast<FastAllreduce*>(self); }

bool bind_arguments(PyObject* const* values, std::size_t positional, PyObject* keywords,
                    Arguments& bound) {
  if (positional > bound.size()) return false;
  for (std::size_t index = 0; index < positional; ++index) bound[index] = *values++;
  if (keywords == nullptr) return true;
  for (Py_ssize_t given = 0; given < Py_SIZE(keywords); ++given) {
    const PyObject* keyword = PyTuple_GetItem(keywords, given);
    const std::size_t index = std::ranges::find(parameter_names, keyword) - parameter_names.begin();
    if (index == bound.size() || bound[index] != nullptr) return false;
    bound[index] = *values++;
  }
  return true;
}

bool is_given(PyObject* value) { return value != nullptr && value != Py_None; }

bool read_name(PyObject* value, std::string& name) {
  if (!is_given(value)) return true;
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value, &size);
  if (text == nullptr) {
    PyErr_Clear();
    return false;
  }
  name = std::string(text, size);
  return true;
}

bool read_op(PyObject* value, ReduceOp& op) {
  if (!is_given(value)) return true;
  const std::optional<ReduceOp> known = as_reduce_op(value);
  op = known.value_or(op);
  return known.has_value();
}

bool read_factor(PyObject* value, double& factor) {
  if (value == nullptr) return true;
  if (!PyFloat_CheckExact(value)) return false;
  factor = PyFloat_AsDouble(value);
  return true;
}

bool read_usual(const Arguments& arguments, PyObject* everyone, Request& request) {
  const auto [tensor, average, name, op, prescale, postscale, process_set] = arguments;
  return tensor != nullptr && !is_given(average) &&
         (process_set == nullptr || process_set == everyone) && read_name(name, request.name) &&
         read_op(op, request.op) && read_factor(prescale, request.prescale) &&
         read_factor(postscale, request.postscale);
}

PyObject* call_fast(PyObject* self, PyObject* const* values, std::size_t count,
                    PyObject* keywords) {
  const FastAllreduce& fields = fields_of(self);
  try {
    Arguments arguments{};
    Request request;
    if (bind_arguments(values, PyVectorcall_NARGS(count), keywords, arguments) &&
        read_usual(arguments, fields.everyone, request)) {
      PyObject* tensor = arguments[0];
      nb::object value =
          session()->submit(std::move(request), tensor, tensor, tensor, fields.waits);
      return value.release().ptr();
    }
  } catch (const std::exception&) {
    raise_current_exception();
    return nullptr;
  }
  return PyObject_Vectorcall(fields.function, values, count, keywords);
}

// The rest makes it pass for a function: with the garbage collector, in a class, and in a pickle.

int traverse(PyObject* self, visitproc visit, void* arg) {
  const FastAllreduce& fields = fields_of(self);
  for (PyObject* held : {fields.attributes, fields.function, fields.everyone}) Py_VISIT(held);
  Py_VISIT(Py_TYPE(self));
  return 0;
}

void deallocate(PyObject* self) {
  const nb::object type = nb::steal(nb::handle(self).type());
  PyObject_GC_UnTrack(self);
  PyObject_ClearWeakRefs(self);
  const FastAllreduce& fields = fields_of(self);
  for (PyObject* held : {fields.attributes, fields.function, fields.everyone}) Py_XDECREF(held);
  PyObject_GC_Del(self);
}

PyObject* get_from_class(PyObject* self, PyObject* instance, PyObject* /*type*/) {
  if (!is_given(instance)) return Py_NewRef(self);
  return PyObject_CallMethod(fields_of(self).function, "__get__", "(O)", instance);
}

PyObject* represent(PyObject* self) { return PyObject_Repr(fields_of(self).function); }

PyObject* pickle_by_name(PyObject* self, PyObject* /*no_arguments*/) {
  return PyObject_GetAttrString(self, "__qualname__");
}

nb::object make_type() {
  static std::array<PyMemberDef, 4> members{
      {{"__weaklistoffset__", T_PYSSIZET, offsetof(FastAllreduce, weak_references), READONLY,
        nullptr},
       {"__vectorcalloffset__", T_PYSSIZET, offsetof(FastAllreduce, call), READONLY, nullptr},
       {"__dictoffset__", T_PYSSIZET, offsetof(FastAllreduce, attributes), READONLY, nullptr}}};
  static std::array<PyGetSetDef, 2> properties{
      {{"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, nullptr, nullptr}}};
  static std::array<PyMethodDef, 2> methods{{{"__reduce__", pickle_by_name, METH_NOARGS, nullptr}}};
  auto slots =
      std::to_array<PyType_Slot>({{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                  {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                                  {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
                                  {Py_tp_descr_get, reinterpret_cast<void*>(get_from_class)},
                                  {Py_tp_repr, reinterpret_cast<void*>(represent)},
                                  {Py_tp_members, members.data()},
                                  {Py_tp_getset, properties.data()},
                                  {Py_tp_methods, methods.data()},
                                  {0, nullptr}});
  PyType_Spec spec{"roundel._core.FastAllreduce", sizeof(FastAllreduce), 0,
                   Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
                       Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_IMMUTABLETYPE,
                   slots.data()};
  nb::object type = nb::steal(PyType_FromSpec(&spec));
  if (!type.is_valid()) throw nb::python_error();
  return type;
}

}  // namespace

nb::object make_fast_allreduce(nb::handle function, nb::handle everyone, bool waits) {
  std::ranges::transform(kParameters, parameter_names.begin(), PyUnicode_InternFromString);
  const nb::object type = make_type();
  PyObject* self = PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.ptr()), 0);
  if (self == nullptr) throw nb::python_error();
  FastAllreduce& fields = fields_of(self);
  fields.call = call_fast;
  fields.function = function.inc_ref().ptr();
  fields.everyone = everyone.inc_ref().ptr();
  fields.waits = waits;
  return nb::steal(self);
}

}  // namespace roundel::python
