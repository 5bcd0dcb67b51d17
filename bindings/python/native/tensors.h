// How tensors cross between Python and the runtime, with no framework linked.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "roundel/tensor.h"

namespace roundel::python {

namespace nb = nanobind;

/// Tells about PyTorch. The two functions serve releases that lack DLPack's exchange table.
void register_torch(nb::handle tensor_type, nb::handle to_dlpack, nb::handle current_stream);
bool is_torch_tensor(nb::handle object);

/// Fills a blank `view` with the object's memory, and returns what keeps the object. A tensor
/// of PyTorch's also needs a `StorageHold`.
std::shared_ptr<void> import_tensor(nb::handle object, bool is_written, Tensor& view);
/// The same but quicker, and it keeps nothing. It serves only PyTorch's
/// tensors in host memory, and leaves `view` blank if it returns false.
bool borrow_tensor(nb::handle object, Tensor& view);
/// True only for a tensor of PyTorch's whose memory holds its values, with no lazy negation or
/// conjugation. False if that is not quick to tell.
bool is_plain_torch_tensor(nb::handle object);
/// The calling thread's current CUDA stream, according to PyTorch.
void* current_stream(int device);
/// A torch tensor or a NumPy array on memory that `owner` keeps.
nb::object export_tensor(const Tensor& tensor, std::shared_ptr<void> owner, bool as_torch);

}  // namespace roundel::python
