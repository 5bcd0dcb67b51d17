#include "tensors/adapter.h"

#include <vector>

#include "tensors/dlpack_adapter.h"

namespace roundel::python {
namespace {

struct RegisteredAdapter {
  PyTypeObject* tensor_type;
  const TensorAdapter* adapter;
};

// The types and adapters are never freed, since operations in flight point to them.
std::vector<RegisteredAdapter> registered_adapters;

}  // namespace

void register_adapter(nb::handle tensor_type, std::unique_ptr<TensorAdapter> adapter) {
  registered_adapters.push_back(
      {reinterpret_cast<PyTypeObject*>(tensor_type.inc_ref().ptr()), adapter.release()});
}

const TensorAdapter& adapter_for(nb::handle object) {
  for (const auto& [tensor_type, adapter] : registered_adapters) {
    if (PyObject_TypeCheck(object.ptr(), tensor_type)) return *adapter;
  }
  static const DLPackAdapter default_adapter;
  return default_adapter;
}

void mark_overwritten(nb::handle tensors) {
  if (!PyTuple_CheckExact(tensors.ptr())) return adapter_for(tensors).mark_overwritten(tensors);
  for (const nb::handle tensor : nb::borrow<nb::tuple>(tensors)) {
    adapter_for(tensor).mark_overwritten(tensor);
  }
}

}  // namespace roundel::python
