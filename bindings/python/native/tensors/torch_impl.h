// Finds the C++ object behind a PyTorch tensor or storage, without linking to PyTorch.
#pragma once

#include <nanobind/nanobind.h>

#include <cstring>
#include <optional>

namespace roundel::python {

namespace nb = nanobind;

inline char* pointer_at(const void* object, std::size_t offset) {
  char* pointer = nullptr;
  std::memcpy(static_cast<void*>(&pointer), static_cast<const char*>(object) + offset,
              sizeof pointer);
  return pointer;
}

/// The object's `c10::TensorImpl` or `c10::StorageImpl`, by a call into PyTorch.
inline char* impl_of(nb::handle object) {
  return static_cast<char*>(PyLong_AsVoidPtr(object.attr("_cdata").ptr()));
}

/// Where Python objects of this type keep that pointer, so that `pointer_at` can read it.
inline std::optional<std::size_t> find_impl_offset(nb::handle object) {
  const char* const impl = impl_of(object);
  const auto bytes = nb::cast<std::size_t>(object.type().attr("__basicsize__"));
  for (std::size_t offset = sizeof(PyObject); offset + sizeof impl <= bytes;
       offset += sizeof impl) {
    if (pointer_at(object.ptr(), offset) == impl) return offset;
  }
  return std::nullopt;
}

}  // namespace roundel::python
