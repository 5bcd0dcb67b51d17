#pragma once

#include "tensors/adapter.h"

namespace roundel::python {

/// The adapter for any type that offers DLPack or the buffer protocol. A framework that registers
/// one from Python needs no C++ of its own.
class DLPackAdapter final : public TensorAdapter {
 public:
  /// Exports NumPy arrays, and refuses tensors on a GPU.
  DLPackAdapter() = default;
  /// `from_dlpack(array)` makes the framework's tensor. `current_stream(device)` returns the
  /// address of a CUDA stream, and is None if the framework has no GPU tensors. Both must outlive
  /// the adapter.
  DLPackAdapter(nb::handle from_dlpack, nb::handle current_stream)
      : from_dlpack_(from_dlpack), current_stream_(current_stream) {}

  MemoryHold import_tensor(nb::handle object, bool is_written, Tensor& view) const override;
  nb::object export_tensor(const Tensor& tensor, std::shared_ptr<void> owner) const override;
  void* current_stream(int device) const override;

 private:
  nb::handle from_dlpack_ = Py_None;
  nb::handle current_stream_ = Py_None;
};

void register_dlpack_adapter(const nb::type_object& tensor_type, nb::handle from_dlpack,
                             nb::handle current_stream);

}  // namespace roundel::python
