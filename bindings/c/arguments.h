// Checks and converts the C interface's arguments, and turns exceptions into statuses.
#pragma once

#include <cstring>
#include <memory>
#include <span>
#include <string>

#include "roundel/c_api.h"
#include "roundel/runtime.h"

namespace roundel {

inline thread_local std::string last_error;

template <class Call>
roundel_status guarded(Call call) noexcept {
  try {
    call();
    return ROUNDEL_OK;
  } catch (const Error& error) {
    last_error = error.what();
    return static_cast<roundel_status>(error.code());
  } catch (const std::exception& error) {
    last_error = error.what();
    return ROUNDEL_SYSTEM_ERROR;
  }
}

inline void require(bool condition, const std::string& complaint) {
  if (!condition) throw Error(ErrorCode::invalid_argument, complaint);
}

template <class T>
T& given(T* pointer, const char* name) {
  if (pointer == nullptr) throw Error(ErrorCode::invalid_argument, std::string(name) + " is null");
  return *pointer;
}

/// The one rule for `struct_size`: the caller's struct may end before the library's does, and the
/// fields that it lacks keep their defaults.
template <class Struct>
Struct read_sized(const Struct& sized, Struct defaults, const char* complaint) {
  const std::size_t size = sized.struct_size;
  if (size <= sizeof size || size > sizeof(Struct) || size % alignof(Struct) != 0) {
    throw Error(ErrorCode::invalid_argument, complaint);
  }
  std::memcpy(&defaults, &sized, size);
  return defaults;
}

template <class T>
std::span<const T> array_of(const T* values, std::size_t count, const char* name) {
  return {count > 0 ? &given(values, name) : nullptr, count};
}

/// Out of range, it becomes a value that the runtime rejects by name.
template <class Enum>
Enum to_enum(int value) {
  return static_cast<Enum>(value >= 0 && value < 255 ? value : 255);
}

inline Tensor to_tensor(const roundel_tensor& tensor) {
  return {
      tensor.data, to_enum<DType>(tensor.dtype), Dims(array_of(tensor.shape, tensor.ndim, "shape")),
      Dims(std::span(tensor.strides, tensor.strides != nullptr ? tensor.ndim : 0)), tensor.device};
}

inline roundel_verdict to_verdict(const NonFinite* found) {
  if (found == nullptr) return {};
  return {found->message.c_str(), found->operand, static_cast<int>(found->cause), found->rank};
}

/// Null stands for the default runtime.
std::shared_ptr<Runtime> resolve(const roundel_runtime* runtime);

}  // namespace roundel
