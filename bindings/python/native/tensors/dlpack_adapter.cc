#include "tensors/dlpack_adapter.h"

#include "tensors/conversion.h"

namespace roundel::python {
namespace {

template <class Array>
MemoryHold hold_array(nb::handle object, Tensor& view) {
  return MemoryHold(
      {}, [](void* array) { delete static_cast<Array*>(array); },
      new Array(import_array<Array>(object, object, view)));
}

}  // namespace

MemoryHold DLPackAdapter::import_tensor(nb::handle object, bool is_written, Tensor& view) const {
  MemoryHold hold = is_written ? hold_array<nb::ndarray<>>(object, view)
                               : hold_array<nb::ndarray<nb::ro>>(object, view);
  if (view.device != kCpu && current_stream_.is_none()) {
    refuse(object, "on a GPU, it must be a torch.Tensor");
  }
  return hold;
}

nb::object DLPackAdapter::export_tensor(const Tensor& tensor, std::shared_ptr<void> owner) const {
  const nb::ndarray<> array = export_array(tensor, std::move(owner));
  if (from_dlpack_.is_none()) return nb::cast(nb::ndarray<nb::numpy>(array));
  return from_dlpack_(nb::ndarray<nb::array_api>(array));
}

void* DLPackAdapter::current_stream(int device) const {
  return reinterpret_cast<void*>(  // NOLINT(performance-no-int-to-ptr)
      nb::cast<std::uintptr_t>(current_stream_(device)));
}

void register_dlpack_adapter(const nb::type_object& tensor_type, nb::handle from_dlpack,
                             nb::handle current_stream) {
  register_adapter(tensor_type, std::make_unique<DLPackAdapter>(from_dlpack.inc_ref(),
                                                                current_stream.inc_ref()));
}

}  // namespace roundel::python
