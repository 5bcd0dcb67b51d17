#include "tensors/conversion.h"

#include <algorithm>
#include <array>
#include <vector>

#include "tensors/exchange_api.h"

namespace roundel::python {
namespace {

/// DLPack's type code for each DType, in order.
constexpr std::array<std::uint8_t, 15> kTypeCodes{
    kDLFloat, kDLFloat, kDLFloat, kDLBfloat, kDLInt,        kDLInt,     kDLInt,    kDLInt,
    kDLUInt,  kDLUInt,  kDLUInt,  kDLUInt,   kBoolTypeCode, kDLComplex, kDLComplex};

bool is_row_major(const DLTensor& source) {
  std::uint64_t expected = 1;
  for (int d = source.ndim; source.strides != nullptr && d-- > 0; expected *= source.shape[d]) {
    if (static_cast<std::uint64_t>(source.strides[d]) != expected) return false;
  }
  return true;
}

}  // namespace

void refuse(nb::handle object, const std::string& why) {
  const std::string type = nb::type_name(object.type()).c_str();
  throw nb::value_error(("cannot use this " + type + ": " + why).c_str());
}

DLDataType dlpack_type_of(DType dtype) {
  return {kTypeCodes[static_cast<std::size_t>(dtype)],
          static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

void describe(nb::handle object, const DLTensor& source, Tensor& view) {
  std::size_t dtype = 0;
  while (dtype < kTypeCodes.size() &&
         (kTypeCodes[dtype] != source.dtype.code ||
          8 * size_of(static_cast<DType>(dtype)) != source.dtype.bits)) {
    ++dtype;
  }
  if (dtype == kTypeCodes.size() || source.dtype.lanes != 1) {
    const std::string name = nb::str(nb::getattr(object, "dtype", nb::none())).c_str();
    refuse(object, "its dtype, " + name + ", is not supported");
  }
  const DLDeviceType device = source.device.device_type;
  if (device != kDLCPU && device != kDLCUDAHost && device != kDLCUDA) {
    refuse(object, "it is neither on the CPU nor on a CUDA device");
  }
  view.data = static_cast<std::byte*>(source.data) + source.byte_offset;
  view.dtype = static_cast<DType>(dtype);
  view.device = device == kDLCUDA ? source.device.device_id : kCpu;
  for (int d = 0; d < source.ndim; ++d) view.shape.push_back(source.shape[d]);
  if (is_row_major(source)) return;  // Without strides, the runtime has less to check.
  for (int d = 0; d < source.ndim; ++d) view.strides.push_back(source.strides[d]);
}

nb::ndarray<> export_array(const Tensor& tensor, std::shared_ptr<void> owner) {
  const nb::capsule capsule(new std::shared_ptr<void>(std::move(owner)), [](void* kept) noexcept {
    delete static_cast<std::shared_ptr<void>*>(kept);
  });
  const std::vector<std::size_t> shape(tensor.shape.begin(), tensor.shape.end());
  const auto [code, bits, lanes] = dlpack_type_of(tensor.dtype);
  return {tensor.data,
          shape.size(),
          shape.data(),
          capsule,
          nullptr,
          {code, bits, lanes},
          tensor.device == kCpu ? kDLCPU : kDLCUDA,
          std::max(tensor.device, 0)};
}

}  // namespace roundel::python
