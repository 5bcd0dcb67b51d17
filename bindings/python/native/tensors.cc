#include "tensors.h"

#include <nanobind/ndarray.h>

#include <array>
#include <string>

#include "exchange_api.h"
#include "storage_hold.h"

namespace roundel::python {
namespace {

/// It keeps its references for the life of the process.
struct Torch {
  nb::handle tensor_type;
  nb::handle to_dlpack;
  nb::handle current_stream;
  nb::handle bool_type;
  nb::handle byte_type;
  nb::handle is_neg;
  const ExchangeApi* exchange = nullptr;
} torch;

/// DLPack's type code for each DType, in order.
constexpr std::array<std::uint8_t, 15> kTypeCodes{
    kDLFloat, kDLFloat, kDLFloat, kDLBfloat, kDLInt,        kDLInt,     kDLInt,    kDLInt,
    kDLUInt,  kDLUInt,  kDLUInt,  kDLUInt,   kBoolTypeCode, kDLComplex, kDLComplex};

std::string text_of(nb::handle object) { return nb::str(object).c_str(); }

[[noreturn]] void refuse(nb::handle object, const std::string& why) {
  const std::string type = nb::type_name(object.type()).c_str();
  throw nb::value_error(("cannot use this " + type + ": " + why).c_str());
}

bool is_row_major(const DLTensor& source) {
  std::uint64_t expected = 1;
  for (int d = source.ndim; source.strides != nullptr && d-- > 0; expected *= source.shape[d]) {
    if (static_cast<std::uint64_t>(source.strides[d]) != expected) return false;
  }
  return true;
}

void describe(nb::handle object, const DLTensor& source, Tensor& view) {
  std::size_t dtype = 0;
  while (dtype < kTypeCodes.size() &&
         (kTypeCodes[dtype] != source.dtype.code ||
          8 * size_of(static_cast<DType>(dtype)) != source.dtype.bits)) {
    ++dtype;
  }
  if (dtype == kTypeCodes.size() || source.dtype.lanes != 1) {
    refuse(object, "its dtype, " + text_of(nb::getattr(object, "dtype", nb::none())) +
                       ", is not supported");
  }
  const DLDeviceType place = source.device.device_type;
  if (place != kDLCPU && place != kDLCUDAHost && place != kDLCUDA) {
    refuse(object, "it is neither on the CPU nor on a CUDA device");
  }
  view.data = static_cast<std::byte*>(source.data) + source.byte_offset;
  view.dtype = static_cast<DType>(dtype);
  view.device = place == kDLCUDA ? source.device.device_id : kCpu;
  for (int d = 0; d < source.ndim; ++d) view.shape.push_back(source.shape[d]);
  if (is_row_major(source)) return;  // Without strides, the runtime has less to check.
  for (int d = 0; d < source.ndim; ++d) view.strides.push_back(source.strides[d]);
}

template <class Array>
std::shared_ptr<void> import_array(nb::handle object, nb::handle source, Tensor& view) {
  auto array = std::make_shared<Array>();
  if (!nb::try_cast(source, *array, false)) {
    refuse(object, Array::ReadOnly ? "it must be a tensor or an array of numbers"
                                   : "it must be a tensor or a writable array of numbers");
  }
  const auto [code, bits, lanes] = array->dtype();
  const DLTensor fields{const_cast<void*>(static_cast<const void*>(array->data())),
                        {static_cast<DLDeviceType>(array->device_type()), array->device_id()},
                        static_cast<int>(array->ndim()),
                        {code, bits, lanes},
                        const_cast<std::int64_t*>(array->shape_ptr()),
                        const_cast<std::int64_t*>(array->stride_ptr()),
                        0};
  describe(object, fields, view);
  return array;
}

/// For releases without the exchange table. The oldest of them cannot export bools as such.
std::shared_ptr<void> import_through_capsule(nb::handle object, Tensor& view) {
  const bool is_bool = object.attr("dtype").is(torch.bool_type);
  const nb::object source = is_bool ? object.attr("view")(torch.byte_type) : nb::borrow(object);
  std::shared_ptr<void> owner = import_array<nb::ndarray<>>(object, torch.to_dlpack(source), view);
  if (is_bool) view.dtype = DType::boolean;
  return owner;
}

std::shared_ptr<void> import_torch_tensor(nb::handle object, Tensor& view) {
  try {
    if (torch.exchange == nullptr) return import_through_capsule(object, view);
    VersionedTensor* exported = nullptr;
    if (torch.exchange->export_owning(object.ptr(), &exported) != 0) throw nb::python_error();
    std::shared_ptr<void> owner(exported, exported->deleter);
    describe(object, exported->tensor, view);
    return owner;
  } catch (const nb::python_error& error) {
    if (nb::cast<bool>(object.attr("is_sparse"))) refuse(object, "it is sparse");
    const std::string text = text_of(error.value());
    refuse(object, text.substr(0, text.find('\n')));
  }
}

bool has_adjacent_elements(const Tensor& view) {
  for (std::size_t d = 0; d < view.shape.size(); ++d) {
    if (view.shape[d] > 1 && (view.strides.empty() || view.strides[d] == 1)) return true;
  }
  return false;
}

void refuse_lazy_view(nb::handle object, const Tensor& view) {
  if (view.dtype >= DType::complex64 && nb::cast<bool>(object.attr("is_conj")())) {
    refuse(object, "it is a lazily conjugated view; call resolve_conj() first");
  }
  // Only the imaginary part of a conjugate is lazily negated, so the usual tensor is spared the
  // call. Older releases hide its gaps, by exporting a stride of 1 wherever the size is 1.
  const bool may_have_gaps = torch.exchange == nullptr || !has_adjacent_elements(view);
  if (may_have_gaps && nb::cast<bool>(torch.is_neg(object))) {
    refuse(object, "it is a lazily negated view; call resolve_neg() first");
  }
}

/// nanobind would go through `torch.from_dlpack`, whose Python takes longer than a small allgather.
nb::object export_through_table(const Tensor& tensor, std::shared_ptr<void> owner) {
  struct Manager {
    Dims shape;
    Dims strides;
    std::shared_ptr<void> owner;
  };
  auto* manager = new Manager{tensor.shape, tensor.shape, std::move(owner)};
  std::int64_t stride = 1;
  for (std::size_t d = tensor.shape.size(); d-- > 0; stride *= tensor.shape[d]) {
    manager->strides[d] = stride;
  }
  const auto deleter = [](VersionedTensor* self) {
    delete static_cast<Manager*>(self->manager);
    delete self;
  };
  const DLTensor fields{tensor.data,
                        {kDLCPU, 0},
                        static_cast<int>(tensor.shape.size()),
                        {kTypeCodes[static_cast<std::size_t>(tensor.dtype)],
                         static_cast<std::uint8_t>(8 * size_of(tensor.dtype)), 1},
                        manager->shape.begin(),
                        manager->strides.begin(),
                        0};
  auto* exported = new VersionedTensor{1, 0, manager, deleter, 0, fields};
  void* object = nullptr;
  if (torch.exchange->import_owning(exported, &object) != 0) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(object));
}

}  // namespace

void register_torch(nb::handle tensor_type, nb::handle to_dlpack, nb::handle current_stream) {
  const nb::module_ package = nb::module_::import_("torch");
  torch = {tensor_type.inc_ref(),
           to_dlpack.inc_ref(),
           current_stream.inc_ref(),
           nb::getattr(package, "bool").release(),
           nb::getattr(package, "uint8").release(),
           nb::getattr(tensor_type, "is_neg").release()};
  StorageHold::prepare(tensor_type);
  const nb::object table = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
  constexpr const char* kName = "dlpack_exchange_api";
  if (PyCapsule_IsValid(table.ptr(), kName) == 0) return;
  const auto* exchange = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(table.ptr(), kName));
  if (exchange->major_version == 1) torch.exchange = exchange;
}

bool is_torch_tensor(nb::handle object) {
  return torch.tensor_type.is_valid() &&
         PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(torch.tensor_type.ptr()));
}

std::shared_ptr<void> import_tensor(nb::handle object, bool is_written, Tensor& view) {
  std::shared_ptr<void> owner;
  if (is_torch_tensor(object)) {
    owner = import_torch_tensor(object, view);
    refuse_lazy_view(object, view);
  } else {
    owner = is_written ? import_array<nb::ndarray<>>(object, object, view)
                       : import_array<nb::ndarray<nb::ro>>(object, object, view);
    if (view.device != kCpu) refuse(object, "on a GPU, it must be a torch.Tensor");
  }
  return owner;
}

bool borrow_tensor(nb::handle object, Tensor& view) {
  if (torch.exchange == nullptr || torch.exchange->export_view == nullptr) return false;
  if (!is_torch_tensor(object)) return false;
  DLTensor source;
  if (torch.exchange->export_view(object.ptr(), &source) != 0) {
    PyErr_Clear();  // `import_tensor` says what is wrong with it.
    return false;
  }
  if (source.device.device_type != kDLCPU) return false;
  describe(object, source, view);
  refuse_lazy_view(object, view);
  return true;
}

bool is_plain_torch_tensor(nb::handle object) {
  if (torch.exchange == nullptr || torch.exchange->export_view == nullptr) return false;
  if (!object.type().is(torch.tensor_type)) return false;
  DLTensor source;
  if (torch.exchange->export_view(object.ptr(), &source) != 0) {
    PyErr_Clear();
    return false;
  }
  return source.dtype.code != kDLComplex && torch.is_neg(object).is(Py_False);
}

void* current_stream(int device) {
  if (torch.exchange == nullptr) {
    return PyLong_AsVoidPtr(torch.current_stream(device).attr("cuda_stream").ptr());
  }
  void* stream = nullptr;
  if (torch.exchange->current_stream(kDLCUDA, device, &stream) != 0) throw nb::python_error();
  return stream;
}

nb::object export_tensor(const Tensor& tensor, std::shared_ptr<void> owner, bool as_torch) {
  if (as_torch && torch.exchange != nullptr && tensor.device == kCpu) {
    return export_through_table(tensor, std::move(owner));
  }
  const bool as_bytes = as_torch && tensor.dtype == DType::boolean && torch.exchange == nullptr;
  const DType type = as_bytes ? DType::uint8 : tensor.dtype;
  const nb::capsule keeper(new std::shared_ptr<void>(std::move(owner)), [](void* kept) noexcept {
    delete static_cast<std::shared_ptr<void>*>(kept);
  });
  const std::vector<std::size_t> shape(tensor.shape.begin(), tensor.shape.end());
  const nb::dlpack::dtype dtype{kTypeCodes[static_cast<std::size_t>(type)],
                                static_cast<std::uint8_t>(8 * size_of(type)), 1};
  const nb::ndarray<> array(tensor.data, shape.size(), shape.data(), keeper, nullptr, dtype,
                            tensor.device == kCpu ? kDLCPU : kDLCUDA, std::max(tensor.device, 0));
  if (!as_torch) return nb::cast(nb::ndarray<nb::numpy>(array));
  const nb::object exported = nb::cast(nb::ndarray<nb::pytorch>(array));
  return as_bytes ? exported.attr("view")(torch.bool_type) : exported;
}

}  // namespace roundel::python
