// Conversions between DLPack's description of a tensor and the runtime's, which all adapters share.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <memory>
#include <string>

#include "roundel/tensor.h"

namespace roundel::python {

namespace nb = nanobind;

/// Raises a ValueError that names the object's type.
[[noreturn]] void refuse(nb::handle object, const std::string& why);

DLDataType dlpack_type_of(DType dtype);
/// Fills a blank `view` from `source`. `object` is the tensor that an error names.
void describe(nb::handle object, const DLTensor& source, Tensor& view);

/// Fills a blank `view` from `source`, which is `object` or a DLPack capsule of it. The result
/// keeps the memory alive. `Array` is a `nb::ndarray`.
template <class Array>
Array import_array(nb::handle object, nb::handle source, Tensor& view) {
  Array array;
  if (!nb::try_cast(source, array, false)) {
    refuse(object, Array::ReadOnly ? "it must be a tensor or an array of numbers"
                                   : "it must be a tensor or a writable array of numbers");
  }
  const auto [code, bits, lanes] = array.dtype();
  const DLTensor fields{const_cast<void*>(static_cast<const void*>(array.data())),
                        {static_cast<DLDeviceType>(array.device_type()), array.device_id()},
                        static_cast<int>(array.ndim()),
                        {code, bits, lanes},
                        const_cast<std::int64_t*>(array.shape_ptr()),
                        const_cast<std::int64_t*>(array.stride_ptr()),
                        0};
  describe(object, fields, view);
  return array;
}

/// An array on the dense memory of `tensor`, which `owner` keeps alive.
nb::ndarray<> export_array(const Tensor& tensor, std::shared_ptr<void> owner);

}  // namespace roundel::python
