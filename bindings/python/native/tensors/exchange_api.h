// DLPack 1's table of C functions, which a tensor type offers as __dlpack_c_exchange_api__.
// Distributions still ship DLPack 0.6, whose header lacks it.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>

namespace roundel::python {

inline constexpr std::uint8_t kBoolTypeCode = 6;

struct VersionedTensor {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  void* manager;
  void (*deleter)(VersionedTensor*);
  std::uint64_t flags;
  DLTensor tensor;
};

/// Its functions return 0, or set a Python exception.
struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  void* older_table;
  void* allocate;
  int (*export_owning)(void* object, VersionedTensor** out);
  /// Takes over `tensor`, and gives a new reference to a Python object.
  int (*import_owning)(VersionedTensor* tensor, void** out);
  /// May be null. What `out` points to lasts only until Python code runs again.
  int (*export_view)(void* object, DLTensor* out);
  int (*current_stream)(DLDeviceType type, std::int32_t device, void** out);
};

}  // namespace roundel::python
